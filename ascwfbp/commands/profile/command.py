"""Measure the network under a launcher, or a model's layers on one device."""

from __future__ import annotations

import argparse
import contextlib
import sys

import torch

from ascwfbp.base import checks
from ascwfbp.base.outputs import check_output
from ascwfbp.base.text import count_text, size_text
from ascwfbp.commands.processes import CommandError
from ascwfbp.commands.profile.target import FORMS, interpret
from ascwfbp.commands.user_code import find_function, running
from ascwfbp.compat import devices, horovod_support
from ascwfbp.engine.config import check_timeout
from ascwfbp.lanes import TRANSPORTS, Lanes, world
from ascwfbp.lanes.probe import measure_network
from ascwfbp.profiler import network
from ascwfbp.profiler.model import time_model
from ascwfbp.report.words import gradients, milliseconds, plain
from ascwfbp.solver import MAX_LANES, Network, Workload

MOST_STEPS = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODULE:FUNCTION",
        help=f"a function of no arguments, or FILE.py:FUNCTION. {FORMS} Without it, the network "
        "among the launcher's ranks is measured",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--device",
        help="cpu, cuda or cuda:N. Default: where the model is, or the rank's GPU if any",
    )
    model = parser.add_argument_group("for a model").add_argument
    model("--steps", type=int, default=10, help="how many to time (default: 10)")
    network = parser.add_argument_group("for the network").add_argument
    network("--transport", choices=TRANSPORTS, help="default: as the optimizer chooses")
    network("--interface", help="default: as the optimizer chooses")
    network("--lanes", type=int, default=3, help="all-reduces to run at once (default: 3)")
    network("--timeout", type=float, default=120, help="seconds for any one wait (default: 120)")


def run(args: argparse.Namespace) -> int:
    checks.whole(args.steps, "--steps", low=1, high=MOST_STEPS)
    checks.whole(args.lanes, "--lanes", low=1, high=MAX_LANES)
    check_timeout(args.timeout)
    device = None if args.device is None else _device(args.device)
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is not the result.
        found = _network(args, device) if args.model is None else _model(args, device)
    if found is not None and args.output is None:
        print(found.to_json(), end="")
    elif found is not None:
        found.save(args.output)
        print(f"Wrote {plain(args.output)}", file=sys.stderr)
    return 0


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(devices.gpu_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in known:
        raise CommandError(f"there is no device {name!r} here. Use one of: {', '.join(known)}.")
    return torch.device(name)


def _network(args: argparse.Namespace, device: torch.device | None) -> Network | None:
    """The network, on rank 0."""
    try:
        ranks = _join()
        if devices.gpu_count() and device in (None, torch.device("cuda")):
            device = devices.device_of_rank(world.local_rank())
        device = device or torch.device("cpu")
        if args.transport == "nccl" and device.type != "cuda":
            raise CommandError("--transport nccl needs a GPU. On the CPU, leave it out.")
        lanes = Lanes(ranks, args.timeout, args.interface)
        with contextlib.closing(lanes):
            _check_on_rank_0(args.output, lanes)
            horovod_support.let_rest(lanes, True)  # As it does beside the optimizer.
            devices.select(device)
            count = lanes.open_up_to(device, args.lanes, args.transport)
            samples = measure_network(lanes, device, count, network.LARGEST_BYTES)
            by_hosts = measure_network(lanes, device, count, network.LARGEST_BYTES, True)
            horovod_support.let_rest(lanes, False)
    except RuntimeError as error:
        raise CommandError(str(error)) from None
    if ranks.rank != 0:
        return None
    found = network.fit(samples, ranks.size, by_hosts, len(lanes.teams) if by_hosts else 0)
    print(
        f"{ranks.size} ranks on {lanes.route(device)} over {lanes.transports[device.type]}: a "
        f"small all-reduce takes {milliseconds(found.alone.seconds[0])}, and large ones move "
        f"{size_text(round(found.link.bytes_per_second))}/s"
    )
    if (way := found.by_hosts) is not None:
        print(
            f"By {way.hosts} hosts: {milliseconds(way.alone.seconds[0])}, "
            f"and {size_text(round(way.link.bytes_per_second))}/s"
        )
    return found


def _check_on_rank_0(output: str | None, lanes: Lanes) -> None:
    """Only its host needs the folder, but every rank has to stop."""
    refusal = ""
    if output is not None and lanes.rank == 0:
        try:
            check_output(output, "--output", Network.KIND)
        except (ValueError, OSError) as error:
            refusal = str(error)
    if refusal := lanes.broadcast(refusal.encode(), 0, "Checking --output").decode():
        raise CommandError(refusal)


def _join() -> world.World:
    ranks = world.find_world()
    if ranks.size == 1:
        raise CommandError(
            "a network needs two ranks or more, and this is the only one. Use your job's launcher, "
            "as in `horovodrun -np 2 -H a:1,b:1 ascwfbp profile -o network.json`. To time a "
            "model's layers instead, give its module:function."
        )
    return ranks


def _model(args: argparse.Namespace, device: torch.device | None) -> Workload:
    if args.output is not None:
        check_output(args.output, "--output", Workload.KIND, [args.model.rpartition(":")[0]])
    with running(args.model):
        model, forward, optimizer = interpret(find_function(args.model)(), device)
        timing = time_model(model, forward, optimizer, args.steps)
    found = timing.workload
    update = "plain SGD" if optimizer is None else plain(type(optimizer).__name__)
    print(
        f"{gradients(found)} on {timing.device}: "
        f"forward {milliseconds(found.forward_seconds)}, backward "
        f"{milliseconds(found.backward_seconds)}, update {milliseconds(found.update_seconds)} "
        f"({update}), as medians of {count_text(args.steps, 'step')}"
    )
    for what, names in (("Unused", timing.unused), ("Sparse, and left out", timing.sparse)):
        if names:
            print(f"{what}: {count_text(len(names), 'parameter')}, such as {plain(names[0])}")
    return found
