"""Chooses the groups that travel in two halves, so that a script that clips can still overlap.

The norm needs only each group's reduce-scatter. Its all-gather can wait for the next forward.
"""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Container
from dataclasses import replace

from ascwfbp.solver.extrapolate import with_batch
from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule, Slice, Transfer
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.split import split_large
from ascwfbp.solver.strategies import solve
from ascwfbp.solver.workload import Workload

GROUPS, TURNS = 8, 2
SLOWER = 1.2
LEAST_GAIN = 2e-4  # Of the step, for each group that is split.


def solve_halves(workload: Workload, network: Network, lanes: int, limit: int) -> Schedule:
    """Groups and halves are chosen in turns, since what is split weighs half during backward."""
    cap, sizes = (
        min(limit, workload.bytes // GROUPS + 1),
        {g.name: g.bytes for g in workload.gradients},
    )
    halved: set[str] = set()
    found = []
    for _ in range(TURNS):
        weighed = (
            replace(g, bytes=g.bytes // (1 + (g.name in halved))) for g in workload.gradients
        )
        lighter = replace(workload, gradients=tuple(weighed))
        most = cap * lighter.bytes // max(workload.bytes, 1) + 1
        transfers = tuple(
            replace(t, slices=tuple(Slice(name, 0, sizes[name]) for name in t.tensors))
            for t in solve(lighter, network, "optimal", lanes, max_group_bytes=most).transfers
        )
        groups = split_large(Schedule(transfers), max(min(limit, 2 * cap), 1), lanes)
        found.append(in_halves(groups, workload, network, lanes))
        halved = {n for t in found[-1].transfers if t.collective == "halves" for n in t.tensors}
    return min(found, key=_hedged(workload, network))


def in_halves(groups: Schedule, workload: Workload, network: Network, lanes: int) -> Schedule:
    """The same all-reduces, with those split for which the simulator finds that it pays.

    It splits those that forward needs last, or that are ready first, and then tries each alone.
    Halves get the last half of the lanes to themselves. Behind an all-reduce, Gloo's two directions
    would fall out of step, which left a quarter of the link idle.
    """

    def split(chosen: Container[int]) -> Schedule:
        first = min(lanes - lanes // 2, lanes - 1)
        turns, halves = itertools.cycle(range(first or 1)), itertools.cycle(range(first, lanes))
        transfers = tuple(
            Transfer(t.slices, next(halves), "halves", needed_at="forward")
            if number in chosen
            else Transfer(t.slices, next(turns), needed_at="forward")
            for number, t in enumerate(groups.transfers)
        )
        return Schedule(transfers, "halves")

    seconds = _hedged(workload, network)

    @functools.cache
    def cost(chosen: frozenset[int]) -> float:
        return seconds(split(chosen) if chosen else groups) * (1 + LEAST_GAIN * len(chosen))

    needed = {gradient.name: gradient.needed_seconds for gradient in workload.gradients}
    numbers = range(len(groups.transfers))
    by_need = sorted(
        numbers, key=lambda n: -min(map(needed.__getitem__, groups.transfers[n].tensors))
    )
    starts = (
        frozenset(order[:stop]) for order in (numbers, by_need) for stop in range(len(order) + 1)
    )
    best = min(starts, key=cost)
    while (other := min([best, *(best ^ {n} for n in numbers)], key=cost)) != best:
        best = other
    return split(best) if best else groups


def _hedged(workload: Workload, network: Network) -> Callable[[Schedule], float]:
    """Halves that just keep the link fed leave it idle when compute is a little slower."""
    both = workload, with_batch(workload, SLOWER)
    return lambda plan: statistics.fmean(simulate(plan, w, network).step_seconds for w in both)
