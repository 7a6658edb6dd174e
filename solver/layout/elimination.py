"""Minimises a sum of tables over discrete variables, by a dynamic program over their graph."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ascwfbp.solver.network import Floats

MOST_ENTRIES = 1 << 15

Scope = tuple[int, ...]
Table = tuple[Scope, Floats]
"""An array with one dimension for each variable of its scope, in rising order."""


def fewest_neighbours_first(count: int, scopes: Iterable[Scope]) -> list[int]:
    """An order that keeps the tables of a chain of residual blocks small."""
    neighbours: list[set[int]] = [set() for _ in range(count)]
    for scope in scopes:
        for variable in scope:
            neighbours[variable].update(set(scope) - {variable})
    heap = sorted((len(others), variable) for variable, others in enumerate(neighbours))
    order: dict[int, None] = {}
    while heap:
        degree, variable = heapq.heappop(heap)
        if variable in order or degree != len(neighbours[variable]):
            continue
        order[variable] = None
        for other in neighbours[variable]:
            neighbours[other] |= neighbours[variable]
            neighbours[other] -= {other, variable}
            heapq.heappush(heap, (len(neighbours[other]), other))
    return list(order)


def minimise(sizes: Sequence[int], tables: Iterable[Table], order: Sequence[int]) -> list[int]:
    """Sums up the variables in `order`, then decides them in the reverse one. Ties go to value 0.

    This is exact unless a table would pass MOST_ENTRIES. Its terms are then minimised in groups.
    """
    turn = {variable: at for at, variable in enumerate(order)}
    buckets: list[list[Table]] = [[] for _ in sizes]

    def file(table: Table) -> None:
        if table[0]:
            buckets[min(table[0], key=turn.__getitem__)].append(table)

    for table in tables:
        file(table)
    for variable in order:
        for scope, members in _groups(sizes, buckets[variable]):
            total = sum(
                values.reshape([sizes[v] if v in own else 1 for v in scope])
                for own, values in members
            )
            file((tuple(v for v in scope if v != variable), np.min(total, scope.index(variable))))
    chosen = [0] * len(sizes)
    for variable in reversed(order):
        costs = np.zeros(sizes[variable])
        for scope, values in buckets[variable]:
            costs += values[tuple(slice(None) if v == variable else chosen[v] for v in scope)]
        chosen[variable] = int(costs.argmin())
    return chosen


def _groups(sizes: Sequence[int], tables: list[Table]) -> list[tuple[Scope, list[Table]]]:
    groups: list[tuple[set[int], list[Table]]] = []
    for table in sorted(tables, key=lambda table: -table[1].size):
        for scope, members in groups:
            if math.prod(sizes[v] for v in scope.union(table[0])) <= MOST_ENTRIES:
                scope.update(table[0])
                members.append(table)
                break
        else:
            groups.append((set(table[0]), [table]))
    return [(tuple(sorted(scope)), members) for scope, members in groups]
