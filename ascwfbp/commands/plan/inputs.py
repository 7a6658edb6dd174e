"""From the options of `ascwfbp plan` to a workload and a network, as given and as asked about."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass, field, replace

from ascwfbp.base import checks
from ascwfbp.base.text import count_text, size_text
from ascwfbp.commands.units import parse_bandwidth, parse_seconds
from ascwfbp.profiler.formats.files import naming, read_file, read_layers
from ascwfbp.profiler.formats.timings import SATURATED, Timings
from ascwfbp.solver import Network, Workload, extrapolate

PAPER_CONTENTION = 1.5
MAX_RANKS = 10**6


@dataclass
class Inputs:
    """`changes` are the what-ifs applied, and `work` the samples of a step relative to before."""

    workload: Workload
    network: Network
    source: str
    notes: list[str] = field(default_factory=list)
    measured_bytes: tuple[int, int] | None = None
    changes: list[str] = field(default_factory=list)
    work: float = 1.0

    def unmeasured(self, sizes: list[int]) -> list[str]:
        """A note if any of the messages is far outside the sizes that were timed."""
        if not self.measured_bytes or not sizes:
            return []
        low, high = self.measured_bytes
        if max(sizes) <= 2 * high and min(sizes) >= low - 4096:
            return []
        return [
            f"the network was timed from {size_text(low)} to {size_text(high)}: the times of "
            "groups outside that range are extrapolated"
        ]


def read_inputs(args: argparse.Namespace) -> Inputs:
    """The job as measured or stated."""
    for option, low in (("ranks", 1), ("measured_ranks", 2)):
        if (count := getattr(args, option)) is not None:
            checks.whole(count, f"--{option.replace('_', '-')}", low, MAX_RANKS)
    if args.network is not None:
        if args.latency is not None or args.per_byte is not None:
            raise ValueError("give --network or else --latency and --per-byte, not both")
        return _from_file(args)
    if args.latency is None or (args.per_byte is None and args.bandwidth is None):
        raise ValueError("give --network FILE, or --latency with --bandwidth or --per-byte")
    if args.run is not None:
        raise ValueError("--run chooses among the runs in a file: give --network FILE")
    return _from_numbers(args)


def _from_file(args: argparse.Namespace) -> Inputs:
    workload = read_layers(args.layers)
    contents = read_file(args.network, args.run, Network.KIND)
    value = contents.value
    if isinstance(value, Timings):
        with naming(args.network):
            network = value.network(SATURATED if args.contention is None else args.contention)
        sizes = [size for size, _ in value.points if size]
        notes = [f"{args.network}: {note}" for note in value.notes]
        inputs = Inputs(workload, network, contents.format, notes, (min(sizes), max(sizes)))
    elif args.contention is not None:
        raise ValueError(f"{args.network} states its own contention: leave out --contention")
    else:
        assert isinstance(value, Network)
        inputs = Inputs(workload, value, contents.format)
    stated = inputs.network.ranks
    if stated and args.measured_ranks not in (None, stated):
        raise ValueError(f"{args.network} is of {stated} ranks: leave out --measured-ranks")
    inputs.network = replace(inputs.network, ranks=stated or args.measured_ranks)
    return inputs


def _from_numbers(args: argparse.Namespace) -> Inputs:
    latency = parse_seconds(args.latency, "--latency")
    ranks = args.measured_ranks
    notes: list[str] = []
    if args.per_byte is not None:
        per_byte, contention = parse_seconds(args.per_byte, "--per-byte"), PAPER_CONTENTION
    else:
        ranks = ranks or args.ranks
        per_byte, contention = _per_byte(args.bandwidth, ranks, notes), SATURATED
    contention = contention if args.contention is None else args.contention
    network = replace(Network.linear(latency, per_byte, contention), ranks=ranks)
    return Inputs(read_layers(args.layers), network, "as given", notes)


def _per_byte(bandwidth: str, ranks: int | None, notes: list[str]) -> float:
    if ranks is None:
        notes.append("--bandwidth is taken to join 2 ranks, as their number is not known")
    return extrapolate.ring_traffic(ranks or 2) / parse_bandwidth(bandwidth, "--bandwidth")


def what_if(given: Inputs, args: argparse.Namespace) -> Inputs:
    """The job with other ranks, links or batches, if the options ask for any."""
    asked = replace(given, notes=[*given.notes], changes=[])
    measured = given.network.ranks
    if args.ranks not in (None, measured):
        if measured is None:
            raise ValueError("--ranks needs the ranks that were measured: add --measured-ranks N")
        asked.network = extrapolate.with_ranks(asked.network, measured, args.ranks)
        asked.changes.append(f"{count_text(args.ranks, 'rank')} instead of {measured}")
        if (way := given.network.by_hosts) is not None:
            each, count = measured // way.hosts, asked.network.by_hosts
            hosts = f"on {count.hosts} hosts" if count else f"not by hosts, which have {each} each"
            asked.changes.append(hosts)
        asked.notes.append("other rank counts are taken to form a ring on the same kind of link")
        asked.work *= args.ranks / measured
    if args.bandwidth is not None and (args.network is not None or args.per_byte is not None):
        per_byte = _per_byte(args.bandwidth, asked.network.ranks, asked.notes)
        asked.network = extrapolate.with_per_byte(asked.network, per_byte)
        asked.changes.append(f"links of {args.bandwidth.strip()}")
    if (factor := _batch_factor(args.batch_size, args.measured_batch_size)) != 1:
        asked.workload = extrapolate.with_batch(asked.workload, factor)
        asked.changes.append(f"{factor:.4g} times the batch")
        asked.notes.append("compute is taken to grow in proportion to the batch")
        asked.work *= factor
    return asked


def _batch_factor(batch: str | None, measured: int | None) -> float:
    if batch is None:
        return 1.0
    if re.fullmatch(r"\d{0,6}\.?\d{1,6}[xX]", batch) and float(batch[:-1]):
        return float(batch[:-1])
    if not re.fullmatch(r"[1-9]\d{0,8}", batch):
        raise ValueError(
            f"--batch-size must be a count, or a factor as in 2x, not {checks.show(batch)}"
        )
    if measured is None:
        raise ValueError(
            f"--batch-size {batch} needs the batch that the layers were timed with: add "
            "--measured-batch-size N, or give a factor as in 2x"
        )
    return int(batch) / checks.whole(measured, "--measured-batch-size", low=1)
