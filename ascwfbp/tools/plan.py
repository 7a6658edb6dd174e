"""`ascwfbp plan`: a schedule for a table of layers, with no torch and no cluster."""

from __future__ import annotations

import argparse
import json
import os
import sys

from ascwfbp.profiler.formats import read_layers
from ascwfbp.solver import (
    STRATEGIES,
    Network,
    Schedule,
    Timeline,
    Workload,
    check_strategy,
    simulate,
    solve,
)

_SHOWN_GROUPS = 20
_NAME_WIDTH = 32


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "layers",
        metavar="LAYERS.csv",
        help="columns name, bytes, backward_ms and optionally forward_ms; rows in forward order",
    )
    add("--latency", type=float, required=True, help="seconds to start an all-reduce")
    add("--per-byte", type=float, required=True, help="seconds that an all-reduce takes per byte")
    add(
        "--contention",
        type=float,
        default=1.5,
        help="slowdown of two all-reduces side by side, from 1 (none) to 2 (a saturated link); "
        "default: %(default)s",
    )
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
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--output", metavar="FILE", help="also save the schedule, for Optimizer(schedule=FILE)")


def run(args: argparse.Namespace) -> int:
    check_strategy(args.strategy)
    network = Network.linear(args.latency, args.per_byte, args.contention)
    workload = read_layers(args.layers)
    if args.output and os.path.exists(args.output) and os.path.samefile(args.output, args.layers):
        raise ValueError(f"--output would overwrite the input, {args.layers}")
    schedule = solve(workload, network, args.strategy, args.lanes)
    timeline = simulate(schedule, workload, network)
    if args.output is not None:
        schedule.save(args.output)
    if args.json:
        print(json.dumps(_report(schedule, workload, timeline), indent=2))
    else:
        print("\n".join([*_summary(schedule, workload), *_groups(schedule, timeline)]))
    return 0


def _report(schedule: Schedule, workload: Workload, timeline: Timeline) -> dict[str, object]:
    return {
        "strategy": schedule.strategy,
        "step_seconds": schedule.step_seconds,
        "lower_bound_seconds": schedule.lower_bound_seconds,
        "gap": schedule.gap,
        "compute_seconds": workload.compute_seconds,
        "lanes": schedule.lanes,
        "groups": [
            {
                "tensors": transfer.tensors,
                "lane": transfer.lane,
                "bytes": transfer.bytes,
                "start_seconds": span.start_seconds,
                "end_seconds": span.end_seconds,
            }
            for transfer, span in zip(schedule.transfers, timeline.transfers, strict=True)
        ],
    }


def _summary(schedule: Schedule, workload: Workload) -> list[str]:
    step, bound = schedule.step_seconds or 0.0, schedule.lower_bound_seconds or 0.0
    return [
        f"{schedule.strategy}: {_count(len(workload.gradients), 'tensor')} "
        f"({_size(workload.bytes)}) in {_count(len(schedule.transfers), 'group')} "
        f"on {_count(schedule.lanes, 'lane')}",
        f"predicted step  {step * 1000:.3f} ms (compute {workload.compute_seconds * 1000:.3f} ms)",
        f"lower bound     {bound * 1000:.3f} ms (gap {schedule.gap:.3%})",
    ]


def _groups(schedule: Schedule, timeline: Timeline) -> list[str]:
    rows = []
    for index, transfer in enumerate(schedule.transfers):
        span, names = timeline.transfers[index], transfer.tensors
        held = _name(names[0])
        if len(names) > 1:
            held += f" .. {_name(names[-1])} ({len(names)})"
        rows.append(
            f"{index:5} {transfer.lane:5} {_size(transfer.bytes):>10} "
            f"{span.start_seconds * 1000:10.3f} {span.end_seconds * 1000:10.3f}  {held}"
        )
    if len(rows) > _SHOWN_GROUPS + 1:
        half = _SHOWN_GROUPS // 2
        rows[half:-half] = [f"  ... {len(rows) - 2 * half} more groups: --json lists them all"]
    return ["", "group  lane       size   start ms     end ms  tensors", *rows] if rows else []


def _name(name: str) -> str:
    """Shortened, and with nothing that a terminal would obey or could not encode."""
    if len(name) > _NAME_WIDTH:
        name = "~" + name[1 - _NAME_WIDTH :]
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
    encoding = sys.stdout.encoding or "utf-8"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def _size(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} B"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
