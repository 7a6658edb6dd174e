"""Improves a plan a few mesh axes at a time, choosing for all operators together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from ascwfbp.solver.layout.elimination import Table, fewest_neighbours_first, minimise
from ascwfbp.solver.layout.moves import Mesh
from ascwfbp.solver.layout.placement import divides
from ascwfbp.solver.layout.plan import REPLICATED, Axes
from ascwfbp.solver.layout.space import primes
from ascwfbp.solver.layout.terms import Domain, Terms

MOST_SWEEPS = 4

Weights = tuple[float, float]
"""Of gradients' all-reduces and of a byte of memory, against the cost that is waited for."""


def halve(terms: Terms, weights: Weights) -> list[Axes]:
    """SMSG's recursion: each axis in turn divides the devices, and operators pick by weight.

    The heaviest picks first, knowing the best that the lighter ones can do about its choice.
    """
    order, count = _by_weight(terms), len(terms.space.mesh)
    chosen = [(REPLICATED,) * count] * len(order)
    for axis in range(count):
        chosen = _rechoose(terms, chosen, (axis,), weights, order)
    return [chosen[variable] for variable in terms.classes]


def reconsider(terms: Terms, start: Sequence[Axes], weights: Weights) -> list[Axes]:
    """One more pass by weight, now that each axis knows the others."""
    return _sweep(terms, start, weights, _by_weight(terms), 1)


def descend(terms: Terms, start: Sequence[Axes], weights: Weights) -> list[Axes]:
    """Coordinate descent whose every step is the optimum for its axes."""
    order = fewest_neighbours_first(len(terms.members), (use.scope for use in terms.uses))
    return _sweep(terms, start, weights, order, MOST_SWEEPS)


def _by_weight(terms: Terms) -> list[int]:
    """Lightest first, as the last to be eliminated is the first to be decided."""
    weights = [op.flops for op in terms.space.graph.operators]
    weights += [-1.0] * len(terms.space.graph.parameters)
    return sorted(range(len(terms.members)), key=lambda variable: weights[terms.members[variable]])


def _sweep(
    terms: Terms, start: Sequence[Axes], weights: Weights, order: Sequence[int], sweeps: int
) -> list[Axes]:
    chosen = [start[member] for member in terms.members]
    settled: set[tuple[int, ...]] = set()
    for _ in range(sweeps):
        for axes in _neighbourhoods(terms, chosen):
            if axes not in settled:
                before, chosen = chosen, _rechoose(terms, chosen, axes, weights, order)
                settled = {axes, *(settled if chosen == before else ())}
    return [chosen[variable] for variable in terms.classes]


def _neighbourhoods(terms: Terms, chosen: Sequence[Axes]) -> list[tuple[int, ...]]:
    """All axes, those between nodes, those inside, and each run of like axes with its two ends."""
    mesh = terms.space.mesh
    outer = max(len(mesh) - len(primes(terms.pricer.per_node)), 0)
    columns = list(zip(*chosen, strict=True))
    every = tuple(range(len(mesh)))
    found = [every, every[:outer], every[outer:]]
    for _, group in groupby(every, lambda axis: (axis < outer, mesh[axis], columns[axis])):
        run = tuple(group)
        found += [run, run[-1:], run[:1]]
    return [axes for axes in dict.fromkeys(found) if axes]


def _rechoose(
    terms: Terms, chosen: list[Axes], axes: tuple[int, ...], weights: Weights, order: Sequence[int]
) -> list[Axes]:
    space = terms.space
    domains = [
        _domain(space.mesh, space.sizes[at], space.options[at], now, axes)
        for at, now in zip(terms.members, chosen, strict=True)
    ]
    mix = np.array([1.0, *weights])
    tables: list[Table] = [((v,), terms.own(v, domain) @ mix) for v, domain in enumerate(domains)]
    tables += [(use.scope, terms.table(use, domains) @ mix) for use in terms.uses]
    picks = minimise([len(domain) for domain in domains], tables, order)
    old = sum(values.flat[0] for _, values in tables)
    new = sum(values[tuple(picks[v] for v in scope)] for scope, values in tables)
    if new >= old * (1 - 1e-14):
        return chosen
    return [domain[pick] for domain, pick in zip(domains, picks, strict=True)]


@lru_cache(maxsize=1 << 15)
def _domain(
    mesh: Mesh, sizes: tuple[int, ...], options: tuple[int, ...], now: Axes, axes: tuple[int, ...]
) -> Domain:
    """The present choice first, then each that does one thing on all of `axes`."""
    others = (tuple(cut if a in axes else old for a, old in enumerate(now)) for cut in options)
    return (now, *(other for other in others if other != now and divides(mesh, other, sizes)))
