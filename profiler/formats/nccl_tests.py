"""Reads the table that nccl-tests' `all_reduce_perf` prints."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ascwfbp.profiler.formats.columns import SECONDS
from ascwfbp.profiler.formats.decimals import read_numbers
from ascwfbp.profiler.formats.logs import Block
from ascwfbp.profiler.formats.table import Row, Table
from ascwfbp.profiler.formats.timings import Timings, read_points, sweeps

HEADER = r"#? ?size count type "
PROGRAM = (
    r"\b(all_reduce|all_gather|reduce_scatter|reduce|broadcast|alltoallv?|sendrecv|gather|scatter"
    r"|hypercube)_perf"
)
_LAST_PLACE = re.compile(r"(?:[.,](\d*))?(?:e([-+]?\d{1,2}))?$")


def nccl_runs(block: Block) -> list[Timings] | str:
    """The out-of-place times, or else the name of the other collective that the table holds."""
    titles = block.header.text.lstrip("# ").split()
    # A script may name many programs before its first table, and then the columns must decide.
    named = block.find("collective test starting: " + PROGRAM) or block.find(PROGRAM)
    programs = [match[1] for match in named]
    # Before the rows are checked, since those of other collectives may leave a column blank.
    loose = [dict(zip(titles, words, strict=False)) for _, words in block.words(len(titles))]
    if other := other_collective(programs, loose):
        return other
    if "redop" not in titles:
        return "an nccl-tests collective with no redop column, such as all-gather"
    for title in ("time", "algbw", "busbw"):
        if title not in titles:
            raise ValueError(f"line {block.header.number}: the header has no column {title}")
    wanted = {title: titles.index(title) for title in titles}
    rows = block.rows(titles, {**wanted, "bytes": 0, "seconds": wanted["time"]})
    devices = block.find(r"^# ?rank (\d{1,7}) (?:group (\d{1,10}) )?")
    group_of = {int(match[1]): match[2] for match in devices}
    runs = runs_of(rows, group_sizes(group_of), programs)
    if isinstance(runs, str):
        return runs
    reached = runs[-1].points[-1][0]
    asked = block.find(r"maxbytes (\d{1,20}) ")
    if asked and not block.closed and reached < int(asked[-1][1]):
        cut = (
            f"line {rows[-1].line}: the log is cut short, at {reached} bytes of the "
            f"{asked[-1][1]} that the run was to reach"
        )
        runs[-1] = replace(runs[-1], notes=(*runs[-1].notes, cut))
    return runs


def other_collective(programs: Sequence[str], rows: Sequence[Mapping[str, str]]) -> str | None:
    """What was timed, if the program's name, the redop or the root rules out an all-reduce."""
    if programs and "all_reduce" not in programs:
        return f"nccl-tests {programs[-1]}_perf"
    redops = [row["redop"] for row in rows if "redop" in row]
    if "none" in redops or (redops and not any(redop[:1].isalpha() for redop in redops)):
        return "an nccl-tests collective with no redop, such as all-gather"
    if rows and rows[0].get("root", "").isdecimal():
        return "an nccl-tests collective with a root, such as reduce"
    return None


def group_sizes(group_of: Mapping[int, str]) -> list[int]:
    """NCCL_TESTS_SPLIT parts the ranks into groups. The table is that of the first."""
    sizes = list(Counter(group_of[rank] for rank in sorted(group_of)).values())
    return [max(group_of) + 1] if len(sizes) == 1 else sizes


def runs_of(
    rows: Sequence[Row], groups: Sequence[int], programs: Sequence[str]
) -> list[Timings] | str:
    """The sweeps among the rows, unless their bandwidths are those of another collective."""
    scales = {"seconds": SECONDS["us"]}
    table = Table(list(rows), scales=scales, titles={"bytes": "size", "seconds": "time"})
    points = read_points(table)
    fewest, most = _possible_ranks(rows)
    ranks, notes = groups[0] if groups else None, []
    if ranks is None or not fewest <= ranks <= most:
        # Only an all-reduce has a busbw above its algbw, so the list may just be shortened.
        if fewest > most or (ranks and most <= 2 and set(programs) != {"all_reduce"}):
            return "an nccl-tests collective whose busbw is not an all-reduce's"
        ranks = fewest if fewest == most else None
        if ranks:
            notes.append(f"the number of ranks, {ranks}, follows from busbw / algbw")
    if len(groups) > 1:
        notes.append(f"{len(groups)} groups of ranks ran at once, and these are the first's times")
    return [
        Timings("nccl-tests", rows[sweep][0].line, tuple(points[sweep]), ranks, tuple(notes))
        for sweep in sweeps(points)
    ]


def _possible_ranks(rows: Sequence[Row]) -> tuple[int, float]:
    """The range of n for which busbw / algbw is 2 (n - 1) / n in every row, given the rounding."""
    numbers = read_numbers(Table(list(rows)), ("algbw", "busbw"))
    low, high = 0.0, math.inf
    for row, algbw, busbw in zip(rows, numbers["algbw"], numbers["busbw"], strict=True):
        alg_error, bus_error = _rounding(row.cells["algbw"]), _rounding(row.cells["busbw"])
        low = max(low, (busbw - bus_error) / (algbw + alg_error))
        if algbw > alg_error:
            high = min(high, (busbw + bus_error) / (algbw - alg_error))
    if low >= 2:
        return 1, 0
    return math.ceil(2 / (2 - low)), math.floor(2 / (2 - high)) if high < 2 else math.inf


def _rounding(printed: str) -> float:
    """A bandwidth has two decimals, or fewer where its column is too narrow for them."""
    match = _LAST_PLACE.search(printed)
    assert match
    return 0.501 * 10.0 ** max(int(match[2] or 0) - len(match[1] or ""), -2)
