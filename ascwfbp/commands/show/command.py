"""`ascwfbp show`: what a file holds, as `ascwfbp plan` would read it."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from ascwfbp.base.text import abridged, count_text, short_name, size_text, visible
from ascwfbp.profiler.formats.files import read_file
from ascwfbp.profiler.formats.timings import Timings
from ascwfbp.solver import Curve, Network, Schedule, Workload

VERSION = 1
_LARGEST_TENSORS = 5
_SHOWN_POINTS = 40

Description = tuple[dict[str, Any], list[str]]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="output of nccl-tests, OSU or Intel MPI Benchmarks, a PipeDream graph.txt, a CSV "
        "table of layers or of sizes and times, or ascwfbp's JSON",
    )
    add("--run", type=int, metavar="N", help="which of several runs in the file, from 1")
    add("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    contents = read_file(args.file, args.run)
    value = contents.value
    if isinstance(value, Workload):
        fields, lines = _workload(value)
    elif isinstance(value, Schedule):
        fields, lines = _schedule(value)
    else:
        fields, lines = _network(value)
    for note in fields.get("notes", ()):
        print(f"ascwfbp show: {visible(args.file)}: {note}", file=sys.stderr)
    if args.json:
        about = {"kind": contents.kind, "format": contents.format, "show_version": VERSION}
        members = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in {**about, **fields}.items())
        print("{\n" + ",\n".join(members) + "\n}")
    else:
        print(f"{contents.kind} ({contents.format}): " + "\n".join(lines))
    return 0


def _workload(workload: Workload) -> Description:
    fields = {
        "tensors": len(workload.gradients),
        "gradient_bytes": workload.bytes,
        "forward_seconds": workload.forward_seconds,
        "backward_seconds": workload.backward_seconds,
    }
    lines = [
        f"{count_text(len(workload.gradients), 'tensor')}, {size_text(workload.bytes)}",
        f"forward   {workload.forward_seconds * 1000:10.3f} ms",
        f"backward  {workload.backward_seconds * 1000:10.3f} ms",
    ]
    if workload.update_seconds:
        lines.append(f"update    {workload.update_seconds * 1000:10.3f} ms")
    if largest := sorted(workload.gradients, key=lambda g: -g.bytes)[:_LARGEST_TENSORS]:
        lines += ["", "      size   ready ms  largest tensors"]
    lines += [
        f"{size_text(g.bytes):>10} {g.ready_seconds * 1000:10.3f}  {short_name(g.name)}"
        for g in largest
    ]
    return fields, lines


def _network(network: Network | Timings) -> Description:
    if isinstance(network, Timings):
        points, notes, way = network.points, network.notes, None
    else:
        points, notes, way = _points(network.alone), (), network.by_hosts
    ranks = count_text(network.ranks, "rank") if network.ranks else "an unstated number of ranks"
    fields: dict[str, Any] = {"ranks": network.ranks, "points": points, "notes": notes}
    lines = [f"{count_text(len(points), 'all-reduce time')} on {ranks}", *_times(points)]
    if way is not None:
        fields["by_hosts"] = {"hosts": way.hosts, "points": _points(way.alone)}
        lines += [
            "",
            f"Reduced inside each of {way.hosts} hosts first",
            *_times(_points(way.alone)),
        ]
    return fields, lines


def _points(curve: Curve) -> tuple[tuple[int, float], ...]:
    return tuple(zip(curve.bytes, curve.seconds, strict=True))


def _times(points: tuple[tuple[int, float], ...]) -> list[str]:
    rows = [
        f"{size:14} {seconds * 1e6:14.2f} {size * 8e-9 / seconds if seconds else 0:12.3f}"
        for size, seconds in points
    ]
    header = "         bytes        time us  Gbit/s of data"
    return ["", header, *abridged(rows, _SHOWN_POINTS, "points")]


def _schedule(schedule: Schedule) -> Description:
    sizes = schedule.tensor_bytes
    fields = {
        "strategy": schedule.strategy,
        "tensors": len(sizes),
        "gradient_bytes": sum(sizes.values()),
        "transfers": len(schedule.transfers),
        "lanes": schedule.lanes,
        "overlaps": schedule.overlaps,
        "sharded": schedule.sharded,
        "step_seconds": schedule.step_seconds,
    }
    lines = [
        f"{short_name(schedule.strategy)}, {count_text(len(sizes), 'tensor')} "
        f"({size_text(sum(sizes.values()))}) in {schedule.outline}"
    ]
    if schedule.step_seconds is not None:
        lines.append(f"a step took {schedule.step_seconds * 1000:.3f} ms, simulated or measured")
    return fields, lines
