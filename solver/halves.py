"""Chooses the groups that travel in two halves, so that a script that clips can still overlap.

The norm needs only each group's reduce-scatter. Its all-gather can wait for the next forward.
"""

from __future__ import annotations

import functools
from collections.abc import Container
from dataclasses import replace

from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule, Slice
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.split import split_large
from ascwfbp.solver.strategies import solve
from ascwfbp.solver.workload import Workload

GROUPS, TURNS = 12, 2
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
        found.append(in_halves(groups, workload, network))
        halved = {n for t in found[-1].transfers if t.collective == "halves" for n in t.tensors}
    return min(found, key=lambda plan: simulate(plan, workload, network).step_seconds)


def in_halves(groups: Schedule, workload: Workload, network: Network) -> Schedule:
    """The same all-reduces, with those split for which the simulator finds that it pays.

    It splits those that forward needs last, or that are ready first, and then tries each alone.
    """

    def split(chosen: Container[int]) -> Schedule:
        transfers = tuple(
            replace(t, collective="halves" if n in chosen else "all_reduce", needed_at="forward")
            for n, t in enumerate(groups.transfers)
        )
        return Schedule(transfers, "halves")

    @functools.cache
    def cost(chosen: frozenset[int]) -> float:
        step = simulate(split(chosen) if chosen else groups, workload, network).step_seconds
        return step * (1 + LEAST_GAIN * len(chosen))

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
