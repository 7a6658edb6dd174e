"""Reads the tables of OSU's `osu_allreduce` and of the Intel MPI Benchmarks' Allreduce."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ascwfbp.base.checks import show
from ascwfbp.profiler.formats.columns import SECONDS
from ascwfbp.profiler.formats.logs import Block
from ascwfbp.profiler.formats.table import Table
from ascwfbp.profiler.formats.timings import Timings, read_points, sweeps

OSU_HEADER = r"# ?size (?:avg |overall|latency ?\(us|bandwidth|mb/s)"
IMB_HEADER = r"(?:group )?#bytes #repetitions|#repetitions "
_LAUNCHED = re.compile(r"\s(?:-np?|--np|--ntasks)[ =]?([1-9]\d{0,6})\s")  # -N counts other things.
_OSU_TITLES = re.compile(r"size|iterations|validation|\w[\w ]{0,30}\([^()]{1,8}\)")


def osu_runs(block: Block, title: str | None) -> list[Timings] | str:
    """The average latencies, or else the name of the other benchmark that the table holds."""
    if title is None:
        raise ValueError(
            f"line {block.header.number}: every OSU collective has this header: put back the "
            "line '# OSU MPI Allreduce Latency Test' above it"
        )
    if not re.fullmatch(r"(?:\S+ )?allreduce latency", title):
        return f"OSU {show(title)}"
    titles = [name.replace(" ", "") for name in _OSU_TITLES.findall(block.header.text)]
    # OSU does not print the number of ranks, but a command line or Intel MPI may have.
    commands = (line.as_typed for line in block.above if "osu_allreduce" in line.text)
    launched = {int(count) for command in commands for count in _LAUNCHED.findall(command)}
    pinned = block.find(r"^mpi startup\(\): (\d{1,7}) \d+ ")
    ranks = max((int(match[1]) + 1 for match in pinned), default=None)
    if len(launched) == 1:
        ranks = launched.pop()
    return _runs("OSU", block, titles, ("avglatency(us)", "latency(us)"), ranks)


def osu_title(block: Block) -> str | None:
    found = block.find(r"^# ?osu (.*) test\b")
    return found[-1][1] if found else None


def imb_runs(block: Block) -> list[Timings] | str:
    """The times `t_avg`, or else the name of the other benchmark that the table holds."""
    names = block.find(r"^# ?benchmarking (\S+)")
    if not names:
        raise ValueError(
            f"line {block.header.number}: every Intel MPI collective has this header: put back "
            "the line '# Benchmarking Allreduce' above it"
        )
    if names[-1][1] not in ("allreduce", "multi-allreduce"):
        return f"Intel MPI {show(names[-1][1])}"
    counts = block.find(r"(?:#processes ?= ?|\( ?\d+ groups of )([1-9]\d{0,6})\b")
    ranks = int(counts[-1][1]) if counts else None
    titles = block.header.text.split()
    return _runs("Intel MPI Benchmarks", block, titles, ("t_avg[usec]",), ranks)


def _runs(
    name: str, block: Block, titles: list[str], times: Sequence[str], ranks: int | None
) -> list[Timings]:
    time = next((title for title in times if title in titles), None)
    if time is None:
        raise ValueError(f"line {block.header.number}: the header has no column {times[0]}")
    size = titles.index("#bytes") if "#bytes" in titles else 0
    rows = block.rows(titles, {"bytes": size, "seconds": titles.index(time)})
    scales = {"seconds": SECONDS["us"]}
    points = read_points(Table(rows, scales=scales, titles={"bytes": "size", "seconds": "time"}))
    return [Timings(name, rows[s][0].line, tuple(points[s]), ranks) for s in sweeps(points)]
