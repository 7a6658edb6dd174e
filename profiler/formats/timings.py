"""All-reduce times by message size, as one run of a benchmark gives them, and their network."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ascwfbp.base import checks
from ascwfbp.profiler.formats.columns import BYTES, SECONDS, Column
from ascwfbp.profiler.formats.decimals import read_numbers
from ascwfbp.profiler.formats.table import Row, Table
from ascwfbp.solver import Curve, Network

SATURATED = 2.0  # The contention of a link that one large all-reduce fills.
_TELLING_BYTES = 4096
_TIME = "(time|latency|duration|elapsed|t|avg|average|mean|median|all_?reduce)"

TIMING_COLUMNS = (
    Column("bytes", "((message|msg)(_size)?|size)?", {**BYTES, "size": BYTES["b"]}),
    Column("seconds", f"({_TIME}(_{_TIME}){{0,2}})?", SECONDS),
    Column("ranks", "(n_?|num_)?(ranks|gpus|procs|processes|workers)|world_size", required=False),
    Column("run", "run", required=False),
)


@dataclass(frozen=True)
class Timings:
    """One run. `points` are (bytes, seconds) in the file's order, from `line` on."""

    format: str
    line: int
    points: tuple[tuple[int, float], ...]
    ranks: int | None = None
    notes: tuple[str, ...] = ()

    def network(self, contention: float = SATURATED) -> Network:
        """A benchmark sends one message at a time, so `contention` has to be assumed."""
        share = checks.amount(contention, "the contention", high=1000) / 2
        repeats: dict[int, list[float]] = {}
        for size, time in sorted(self.points):
            if size:  # Libraries return from an empty all-reduce without sending.
                repeats.setdefault(size, []).append(time)
        if len(repeats) < 2 or max(repeats) < _TELLING_BYTES:
            held = "one size" if len(repeats) == 1 else f"up to {max(repeats, default=0)} B"
            raise ValueError(
                f"line {self.line}: times for {held} cannot tell bandwidth from latency: "
                "measure from a few bytes to many megabytes, or give --latency and --bandwidth "
                "instead of the file"
            )
        sizes = np.array(list(repeats), dtype=np.float64)
        # Noise only ever adds time, so no size is charged more than a larger one took.
        medians = [statistics.median(times) for times in repeats.values()]
        seconds = np.minimum.accumulate(medians[::-1])[::-1]
        back = max(int(np.searchsorted(sizes, sizes[-1] / 4, side="right")) - 1, 0)
        slope = (seconds[-1] - seconds[back]) / (sizes[-1] - sizes[back])
        per_byte = float(min(slope or np.inf, (seconds / sizes).min()))
        latency = max(float(seconds[0] - per_byte * sizes[0]), 0.0)
        # The link's rate is the best that a message reached once its start-up was a small part.
        rates = ((seconds - latency) / sizes)[seconds > 4 * latency]
        per_byte = float(rates.min(initial=per_byte))
        largest = max(repeats)
        beyond = seconds[-1] + per_byte * largest
        alone = Curve((0, *repeats, 2 * largest), (latency, *seconds, beyond))
        link = Curve((0, largest), (0.0, share * per_byte * largest))
        return Network(latency, alone, link, self.ranks)


def read_points(table: Table) -> list[tuple[int, float]]:
    """The columns `bytes` and `seconds` of each row."""
    numbers = read_numbers(table, ("bytes", "seconds"), whole=("bytes",))
    points = list(zip(map(round, numbers["bytes"]), numbers["seconds"], strict=True))
    for row, (size, seconds) in zip(table.rows, points, strict=True):
        if size and not seconds:
            raise ValueError(
                f"line {row.line}: {size} bytes cannot take no time: give more decimals"
            )
    return points


def sweeps(points: Sequence[tuple[int, float]]) -> list[slice]:
    """The runs among rows with one header: where sizes recur, a new run starts at each turn."""
    sizes = [size for size, _ in points]
    changes = [index for index in range(1, len(sizes)) if sizes[index] != sizes[index - 1]]
    if len(changes) < len(set(sizes)):
        return [slice(0, len(sizes))]
    rises = [index for index in changes if sizes[index] > sizes[index - 1]]
    falls = [index for index in changes if sizes[index] < sizes[index - 1]]
    turns = min(falls, rises, key=len)
    return [slice(*ends) for ends in zip([0, *turns], [*turns, len(sizes)], strict=True)]


def table_runs(table: Table) -> list[Timings]:
    """A run for each value of the columns `run` and `ranks`, and for each sweep of the sizes."""
    ranks: Sequence[float | None] = [None] * len(table.rows)
    if "ranks" in table.titles:
        ranks = read_numbers(table, ("ranks",), whole=("ranks",))["ranks"]
    groups: dict[tuple[str, int | None], list[tuple[Row, tuple[int, float]]]] = {}
    for row, count, point in zip(table.rows, ranks, read_points(table), strict=True):
        if count == 0:
            raise ValueError(f"line {row.line}: {table.titles['ranks']} is 0: expected 1 or more")
        key = row.cells.get("run", ""), None if count is None else int(count)
        groups.setdefault(key, []).append((row, point))
    runs = []
    for (_, known), members in groups.items():
        for sweep in sweeps([point for _, point in members]):
            _check_repeats(members[sweep])
            points = tuple(point for _, point in members[sweep])
            runs.append(Timings("CSV", members[sweep][0][0].line, points, known))
    return runs


def _check_repeats(members: Sequence[tuple[Row, tuple[int, float]]]) -> None:
    first: dict[int, Row] = {}
    for row, (size, _) in members:
        if first.setdefault(size, row).others != row.others:
            raise ValueError(
                f"line {row.line}: {size} bytes are also on line {first[size].line}, and another "
                "column differs: name it `run` to choose one, or remove it to take the median"
            )
