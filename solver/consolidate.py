"""Breaks ties: turns the best plan into one that is as fast and has fewer groups."""

from __future__ import annotations

import numpy as np

from ascwfbp.solver.network import Floats
from ascwfbp.solver.problem import Indices, Plan, Problem
from ascwfbp.solver.sweep import Sweep


def consolidate(problem: Problem, plan: Plan, lanes: int, beam: Sweep) -> Plan:
    """Rebuild the plan from its end, making each group as large as the step time allows.

    The groups chosen so far set a deadline for the link and for each lane. The next one begins at
    the earliest boundary where the beam or the plan reached a state that meets those deadlines.
    That state's own predecessor meets the next ones, so the walk always gets to the start.
    """
    states, boundaries = _reachable(problem, plan, lanes, beam)
    sent = problem.sent[boundaries]
    slack = 10 * problem.noise
    deadlines = np.full(1 + lanes, plan.step_seconds - problem.update + slack)
    in_time = problem.earliest_begins(deadlines[0] + slack * problem.count)
    stops = [problem.count]
    while stop := stops[-1]:
        low, high = boundaries.searchsorted([in_time[stop], stop])
        after, ends = problem.send(states[:, low:high], sent[low:high], stop)
        fitting = np.flatnonzero((after <= deadlines[:, None]).all(axis=0))
        if not len(fitting) or len(stops) >= len(plan.stops):
            return plan
        pick = fitting[0]
        lane = after[1:, pick].searchsorted(ends[pick], side="right")
        size = problem.sent[stop] - sent[low + pick]
        link = min(deadlines[0], deadlines[lane]) - problem.link(size)
        start = min(deadlines[lane] - problem.alone(size), link - problem.latency, deadlines[1])
        deadlines = np.array([link, start, *deadlines[1:lane], *deadlines[lane + 1 :]]) + slack
        stops.append(int(boundaries[low + pick]))
    return problem.plan(stops[-2::-1], lanes)


def _reachable(problem: Problem, plan: Plan, lanes: int, beam: Sweep) -> tuple[Floats, Indices]:
    """The beam's states and those that the plan passes through, in the order of boundaries."""
    path = [np.zeros((1 + lanes, 1))]
    begins = [0, *plan.stops[:-1]]
    for begin, stop in zip(begins, plan.stops[:-1], strict=False):
        path.append(problem.send(path[-1], problem.sent[begin : begin + 1], stop)[0])
    boundaries = np.concatenate([beam.boundaries, begins])
    order = boundaries.argsort(kind="stable")
    return np.hstack([beam.states, *path]).take(order, axis=1), boundaries[order]
