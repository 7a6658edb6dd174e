"""Reads the table that nccl-tests' `all_reduce_perf` prints."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ascwfbp.profiler.formats.columns import SECONDS
from ascwfbp.profiler.formats.decimals import read_numbers
from ascwfbp.profiler.formats.logs import Block
from ascwfbp.profiler.formats.table import Row, Table
from ascwfbp.profiler.formats.timings import Timings, read_points, sweeps

HEADER = r"#? ?size count type "
_PROGRAM = (
    r"\b(all_reduce|all_gather|reduce_scatter|reduce|broadcast|alltoallv?|sendrecv|gather|scatter"
    r"|hypercube)_perf"
)
_ROUNDING = 0.00501  # Bandwidths are printed with two decimals.


def nccl_runs(block: Block) -> list[Timings] | str:
    """The out-of-place times, or else the name of the other collective that the table holds."""
    titles = block.header.text.lstrip("# ").split()
    # A script may name many programs before its first table, and then the columns must decide.
    programs = block.find("collective test starting: " + _PROGRAM) or block.find(_PROGRAM)
    names = {match[1] for match in programs}
    if names and "all_reduce" not in names:
        return f"nccl-tests {programs[-1][1]}_perf"
    if "redop" not in titles:
        return "an nccl-tests collective with no redop column, such as all-gather"
    for title in ("time", "algbw", "busbw"):
        if title not in titles:
            raise ValueError(f"line {block.header.number}: the header has no column {title}")
    wanted = {title: titles.index(title) for title in titles}
    rows = block.rows(titles, {**wanted, "bytes": 0, "seconds": wanted["time"]})
    if any(row.cells["redop"] == "none" for row in rows):
        return "an nccl-tests collective whose redop is none, such as all-gather"
    if re.fullmatch(r"\d+", rows[0].cells.get("root", "")):
        return "an nccl-tests collective with a root, such as reduce"

    scales = {"seconds": SECONDS["us"]}
    table = Table(rows, scales=scales, titles={"bytes": "size", "seconds": "time"})
    points = read_points(table)
    fewest, most = _possible_ranks(rows)
    listed = max((int(m[1]) + 1 for m in block.find(r"^# ?rank (\d{1,7}) ")), default=None)
    ranks, notes = listed, []
    if listed is None or not fewest <= listed <= most:
        # Only an all-reduce has a busbw above its algbw, so the list may just be shortened.
        if fewest > most or (listed and most <= 2 and names != {"all_reduce"}):
            return "an nccl-tests collective whose busbw is not an all-reduce's"
        ranks = fewest if fewest == most else None
        if ranks:
            notes.append(f"the number of ranks, {ranks}, follows from busbw / algbw")
    runs = [
        Timings("nccl-tests", rows[sweep][0].line, tuple(points[sweep]), ranks, tuple(notes))
        for sweep in sweeps(points)
    ]
    asked = block.find(r"maxbytes (\d{1,20}) ")
    if asked and not block.closed and points[-1][0] < int(asked[-1][1]):
        cut = (
            f"line {rows[-1].line}: the log is cut short, at {points[-1][0]} bytes of the "
            f"{asked[-1][1]} that the run was to reach"
        )
        runs[-1] = replace(runs[-1], notes=(*notes, cut))
    return runs


def _possible_ranks(rows: Sequence[Row]) -> tuple[int, float]:
    """The range of n for which busbw / algbw is 2 (n - 1) / n in every row, given the rounding."""
    numbers = read_numbers(Table(list(rows)), ("algbw", "busbw"))
    low, high = 0.0, math.inf
    for algbw, busbw in zip(numbers["algbw"], numbers["busbw"], strict=True):
        low = max(low, (busbw - _ROUNDING) / (algbw + _ROUNDING))
        if algbw > _ROUNDING:
            high = min(high, (busbw + _ROUNDING) / (algbw - _ROUNDING))
    if low >= 2:
        return 1, 0
    return math.ceil(2 / (2 - low)), math.floor(2 / (2 - high)) if high < 2 else math.inf
