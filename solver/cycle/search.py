"""Finds a good layout: the best of several starts, improved one change at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from ascwfbp.solver.cycle.model import Layouts, Model, Row
from ascwfbp.solver.cycle.sketch import sketch
from ascwfbp.solver.search import TOLERANCE

_EXHAUSTIVE_GRADIENTS = 7
_WORK = 120_000  # Groups scored in one descent. Counting work, not time, keeps it repeatable.
_MOVES = (-27, -9, -3, -2, -1, 1, 2, 3, 9, 27)
_FEW_GROUPS = 20  # The second sketch's charge in ties, for when compute hides a cruder plan.


@dataclass(frozen=True)
class Found:
    row: Row
    lanes: int
    cost: float


def search(model: Model, lanes: int | None, max_lanes: int) -> Found:
    """The best layout found on `lanes`, or on the fewest lanes that come close to `max_lanes`."""
    best = widest = _search_on(model, lanes or max_lanes, [])
    ceiling = widest.cost * (1 + TOLERANCE)
    while lanes is None and best.lanes > 1:
        fewer = _best(model, Layouts.of([best.row]), best.lanes // 2)
        if fewer.cost > ceiling:
            fewer = _best(model, Layouts.of([best.row]), best.lanes - 1)
        if fewer.cost > ceiling:
            fewer = _search_on(model, best.lanes - 1, [best.row])
        if fewer.cost > ceiling:
            break
        best = fewer
    return best


def _search_on(model: Model, lanes: int, known: list[Row]) -> Found:
    charges = {model.group_seconds, max(model.group_seconds, _FEW_GROUPS * model.tie)}
    starts = [sketch(model, lanes, charge) for charge in sorted(charges)]
    if known:
        starts.append(Layouts.of(known))
    if len(model.grid.workload.gradients) <= _EXHAUSTIVE_GRADIENTS:
        starts.append(Layouts.of(list(_all_of_whole_tensors(model))))
    found = sorted((_best(model, start, lanes) for start in starts), key=lambda f: f.cost)
    work, results = _WORK, []
    for start in found:
        if start.cost < np.inf:
            result, work = _descend(model, start, work)
            results.append(result)
    return min(results, key=lambda result: result.cost)


def _best(model: Model, layouts: Layouts, lanes: int) -> Found:
    costs = model.score(layouts, lanes).cost
    return Found(layouts.row(int(costs.argmin())), lanes, float(costs.min()))


def _descend(model: Model, found: Found, work: int) -> tuple[Found, int]:
    while (price := (len(_MOVES) + 6) * (len(found.row[1]) + 2) ** 2) <= work:
        work -= price
        better = _best(model, Layouts.of([found.row, *_neighbours(found.row)]), found.lanes)
        if better.cost >= found.cost:
            break
        found = better
    return found, work


def _neighbours(row: Row) -> Iterator[Row]:
    points, deferred = row
    for index, flag in enumerate(deferred):
        begin, stop = points[index : index + 2]
        head, rest = points[: index + 1], points[index + 1 :]
        before, after = deferred[:index], deferred[index + 1 :]
        yield points, [*before, not flag, *after]
        for cut in sorted({(begin + stop) // 2, stop - 1} - {begin}):
            for flags in ((flag, flag), (False, True), (True, False)):
                yield [*head, cut, *rest], [*before, *flags, *after]
        if after:
            for merged in sorted({flag, after[0]}):
                yield head + rest[1:], [*before, merged, *after[1:]]
            for move in _MOVES:
                if begin < stop + move < rest[1]:
                    yield [*head, stop + move, *rest[1:]], deferred


def _all_of_whole_tensors(model: Model) -> Iterator[Row]:
    *edges, last = np.flatnonzero(~model.grid.inside).tolist()[1:]
    for kept in product([False, True], repeat=len(edges)):
        points = [0, *(edge for edge, keep in zip(edges, kept, strict=True) if keep), last]
        for deferred in product([False, True], repeat=len(points) - 1):
            yield points, list(deferred)
