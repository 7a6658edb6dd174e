"""`ascwfbp plan`: a schedule for a model's layers and a network, with no torch and no cluster."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

from ascwfbp.base.files import write_whole
from ascwfbp.base.outputs import check_output
from ascwfbp.commands.plan.answer import Request, answer
from ascwfbp.commands.plan.inputs import PAPER_CONTENTION, read_inputs, what_if
from ascwfbp.commands.plan.output import as_json, as_text
from ascwfbp.solver import STRATEGIES, Schedule
from ascwfbp.solver.wire import WIRES

_PLOT_FORMATS = ("png", "svg", "pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s LAYERS (--network FILE | --latency TIME --bandwidth RATE) [--plot FILE] [options]"
    )
    parser.add_argument(
        "layers",
        metavar="LAYERS",
        help="a CSV table (name, bytes, backward_ms, optionally forward_ms; in forward order), "
        "a PipeDream graph.txt or a saved workload",
    )
    add = parser.add_argument_group("the network").add_argument
    add(
        "--network",
        metavar="FILE",
        help="output of nccl-tests, OSU or Intel MPI Benchmarks, a CSV table (bytes, seconds) or "
        "a saved network",
    )
    add("--run", type=int, metavar="N", help="which of several runs in that file, from 1")
    add("--latency", metavar="TIME", help="without a file: the start-up of an all-reduce, as 1.4ms")
    add("--per-byte", metavar="TIME", help="without a file: its time for each byte, as 1.6ns")
    add(
        "--contention",
        type=float,
        help="slowdown of two all-reduces side by side, from 1 (none) to 2 (a saturated link); "
        f"default: {PAPER_CONTENTION} with --per-byte, else 2",
    )
    add = parser.add_argument_group("what if (extrapolated)").add_argument
    add("--bandwidth", metavar="RATE", help="the slowest link between ranks, as 10Gbit or 1.25GB/s")
    add("--ranks", type=int, metavar="N", help="train on this many ranks")
    add("--measured-ranks", type=int, metavar="N", help="the network's ranks, if it does not say")
    add("--batch-size", metavar="N", help="each rank's batch, or a factor as 2x")
    add("--measured-batch-size", type=int, metavar="N", help="the batch that LAYERS was timed with")
    add = parser.add_argument_group("the plan").add_argument
    add(
        "--lanes",
        type=int,
        help="most all-reduces in flight; default: up to 4 for optimal, 2 for asc-wfbp, else 1",
    )
    add(
        "--strategy",
        default="optimal",
        help=f"{', '.join(STRATEGIES)} or buckets:SIZE; default: %(default)s",
    )
    add("--overlap", action="store_true", help="let transfers run on into the next forward")
    add("--clip", action="store_true", help="the script clips by norm, or uses GradScaler")
    add("--shard", action="store_true", help="reduce-scatter, update a shard, then all-gather")
    add("--wire", default="exact", help=f"{', '.join(WIRES)}; default: %(default)s")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", metavar="FILE", help="also draw the strategies and the plan: .png, .svg or .pdf")
    add("--output", metavar="FILE", help="also save the schedule, for Optimizer(schedule=FILE)")


def run(args: argparse.Namespace) -> int:
    request = Request(args.strategy, args.lanes, args.overlap, args.shard, args.wire)
    _check_outputs(args)
    given = read_inputs(args)
    if args.clip:
        given.workload = replace(given.workload, reads=given.workload.reads or "norm")
    found = answer(request, given, what_if(given, args))
    if args.output is not None:
        found.schedule.save(args.output)
    if args.plot is not None:
        from ascwfbp.commands.plan.plot import draw  # Importing matplotlib takes most of a second.

        write_whole(args.plot, draw(found, _plot_format(args.plot)))
    if args.json:
        print(json.dumps(as_json(found), indent=2))
    else:
        print(as_text(found))
    return 0


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the work, so that a mistyped name costs nothing."""
    inputs = args.layers, args.network
    if args.output is not None:
        check_output(args.output, "--output", Schedule.KIND, inputs)
    if args.plot is None:
        return
    check_output(args.plot, "--plot", "plot", inputs)
    if args.output is not None and os.path.realpath(args.plot) == os.path.realpath(args.output):
        raise ValueError(f"--plot would overwrite --output, {args.output!r}: give it another name")
    if _plot_format(args.plot) not in _PLOT_FORMATS:
        raise ValueError(f"--plot must end in .png, .svg or .pdf, not {args.plot!r}")


def _plot_format(path: str) -> str:
    return Path(path).suffix[1:].lower()
