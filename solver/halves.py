"""Chooses the groups that travel in two halves, so that a script that clips can still overlap.

The norm needs only each group's reduce-scatter. Its all-gather can wait for the next forward.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.workload import Workload

LEAST_GAIN = 2e-4  # Of the step, for each group that is split.


def in_halves(groups: Schedule, workload: Workload, network: Network) -> Schedule:
    """The same all-reduces, with those split for which the simulator finds that it pays.

    Forward needs last what is ready first, so it splits from the front, and then tries each alone.
    """

    def split(chosen: Container[int]) -> Schedule:
        transfers = tuple(
            replace(t, collective="halves" if n in chosen else "all_reduce", needed_at="forward")
            for n, t in enumerate(groups.transfers)
        )
        return Schedule(transfers, "halves")

    def cost(chosen: frozenset[int]) -> float:
        step = simulate(split(chosen) if chosen else groups, workload, network).step_seconds
        return step * (1 + LEAST_GAIN * len(chosen))

    count = len(groups.transfers)
    best = min((frozenset(range(stop)) for stop in range(count + 1)), key=cost)
    while (other := min([best, *(best ^ {n} for n in range(count))], key=cost)) != best:
        best = other
    return split(best) if best else groups
