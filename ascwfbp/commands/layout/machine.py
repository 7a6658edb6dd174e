"""From the options of `ascwfbp layout` to a performance model, or to none."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace

from ascwfbp.base import checks
from ascwfbp.base.text import size_text
from ascwfbp.commands.units import parse_bandwidth, parse_seconds
from ascwfbp.profiler.formats import read_network
from ascwfbp.solver import Network
from ascwfbp.solver.extrapolate import ring_traffic
from ascwfbp.solver.layout.prices import Machine, link
from ascwfbp.solver.strategies import bucket_bytes

_LINK = ("network", "run", "measured_ranks", "bandwidth", "latency")
_HARDWARE = (*_LINK, *(f"inside_{name}" for name in _LINK), "tflops", "memory_bandwidth")
_PASSES = 10  # Over a parameter's bytes in an update, as in the default machine.


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "the cost model", "Symbolic, unless any of these is given. The report states the defaults."
    ).add_argument
    add("--performance", action="store_true", help="predict seconds, with the default hardware")
    for prefix, where in (("--", "between nodes"), ("--inside-", "inside a node")):
        add(f"{prefix}network", metavar="FILE", help=f"all-reduce times {where}, as for `plan`")
        add(f"{prefix}run", type=int, metavar="N", help="which of several runs in that file")
        add(f"{prefix}measured-ranks", type=int, metavar="N", help="its ranks, if it does not say")
        add(f"{prefix}bandwidth", metavar="RATE", help="without a file: the link, as 100Gbit")
        add(f"{prefix}latency", metavar="TIME", help="without a file: one hop's time, as 5us")
    add("--tflops", type=float, help="what a device sustains in large matmuls")
    add("--memory-bandwidth", metavar="RATE", help="a device's memory traffic, as 1.5TB/s")


def parse_memory(text: str) -> int:
    try:
        # A bare 40 would be bytes, and 40Gb bits.
        if re.fullmatch(r"\s*[\d.]+\s*([kKMGT]i?B|[kmgt]i?b)\s*", text):
            tera = 1 if "t" not in text.lower() else 1024 if "i" in text else 1000
            return tera * bucket_bytes(re.sub("[tT]", "g", text))
        if 1e3 <= float(text) <= checks.MAX_BYTES:
            return int(float(text))
    except ValueError:
        pass
    raise ValueError(f"--memory must be a size, as in 40GB, 80GiB or 40e9, not {checks.show(text)}")


def read_machine(args: argparse.Namespace) -> tuple[Machine | None, list[str]]:
    """The machine, and lines that say what it is."""
    if not args.performance and all(getattr(args, name) is None for name in _HARDWARE):
        return None, []
    usual = Machine()
    flops, traffic = usual.flops_per_second, usual.bytes_per_second
    if args.tflops is not None:
        if not 1e-6 <= args.tflops <= 1e6:
            raise ValueError(f"--tflops must be from 1e-6 to 1e6, as in 150, not {args.tflops}")
        flops = args.tflops * 1e12
    if args.memory_bandwidth is not None:
        traffic = parse_bandwidth(args.memory_bandwidth, "--memory-bandwidth")
    between, inside = _network(args, "", usual.between), _network(args, "inside-", usual.inside)
    notes = [
        f"A device: {flops / 1e12:g} TFLOP/s{' (default)' * (args.tflops is None)}, with memory at "
        f"{size_text(round(traffic))}/s{' (default)' * (args.memory_bandwidth is None)}"
    ]
    if args.devices > args.per_node:
        notes.append(f"Between nodes: {_describe(between, usual.between)}")
    if args.per_node > 1:
        notes.append(f"Inside a node: {_describe(inside, usual.inside)}")
    if args.devices <= args.per_node and between != usual.between:
        notes.append("The link between nodes is unused, as there is one node: see --inside-network")
    return Machine(between, inside, flops, traffic, traffic / _PASSES), notes


def _network(args: argparse.Namespace, prefix: str, usual: Network) -> Network:
    path, run, ranks, bandwidth, latency = (
        getattr(args, prefix.replace("-", "_") + name) for name in _LINK
    )
    if path is None:
        if (run, ranks) != (None, None):
            raise ValueError(
                f"--{prefix}run and --{prefix}measured-ranks describe a file: give "
                f"--{prefix}network FILE"
            )
        if (bandwidth, latency) == (None, None):
            return usual
        rate, hop = _figures(usual)
        rate = rate if bandwidth is None else parse_bandwidth(bandwidth, f"--{prefix}bandwidth")
        return link(rate, hop if latency is None else parse_seconds(latency, f"--{prefix}latency"))
    if (bandwidth, latency) != (None, None):
        raise ValueError(f"give --{prefix}network, or else its bandwidth and latency, not both")
    network, option = read_network(path, run), f"--{prefix}measured-ranks"
    if network.ranks is None and ranks is None:
        raise ValueError(f"{path} does not say how many ranks it timed: add {option} N")
    if network.ranks and ranks not in (None, network.ranks):
        raise ValueError(f"{path} is of {network.ranks} ranks: leave out {option}")
    return replace(network, ranks=network.ranks or checks.whole(ranks, option, low=2))


def _figures(network: Network) -> tuple[float, float]:
    """The wire's bytes per second, and the seconds of one hop."""
    ranks = max(network.ranks or 2, 2)
    rate = ring_traffic(ranks) / max(network.alone.last_slope, 1e-18)
    return rate, network.alone(0) / (2 * (ranks - 1))


def _describe(network: Network, usual: Network) -> str:
    rate, hop = _figures(network)
    default = " (default)" * (network is usual)
    return f"{size_text(round(rate))}/s and {hop * 1e6:.3g} us a hop{default}"
