"""Picks, among optimal schedules for nearby networks, the one that best survives a real job."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace

from ascwfbp.solver.hosts import with_hosts
from ascwfbp.solver.network import Network, scaled_curve
from ascwfbp.solver.rows import with_rows
from ascwfbp.solver.schedule import Schedule
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.split import dealt
from ascwfbp.solver.strategies import solve
from ascwfbp.solver.workload import Workload

# Factors on the start-up time and on the rest. Start-up is measured on idle cores and grows most
# when they are busy. A faster link also stands for gradients that come late.
SCENARIOS = ((1.0, 0.7), (1.0, 0.85), (2.0, 1.0), (4.0, 1.15), (4.0, 1.4))
# Which scenario each candidate is solved for, and the share of all bytes that caps its groups.
CANDIDATES = ((2, 11), (4, 4), (0, 11), (2, 7), (4, 1), (2, 16))
# The share of a fused group's time that the link loses. A large group mostly travels alone, and
# whenever one rank is late the link then has nothing else to carry.
STALL_SHARE = 0.4


def solve_robustly(
    workload: Workload,
    network: Network,
    lanes: int | None,
    *,
    max_lanes: int,
    group_seconds: float,
    budget_seconds: float,
) -> Schedule:
    """The candidate with the best mean simulated step over SCENARIOS.

    The plain optimum has no slack: each group is ready just as the link falls idle, so any jitter
    shows in the step. It also takes the CPU time of an all-reduce to be free, whereas here each
    group slows backward by `group_seconds`. The first candidate is that optimum, and no other is
    begun after `budget_seconds`.
    """
    deadline = time.monotonic() + budget_seconds

    def plan(way: Network) -> Schedule:
        return with_rows(
            lambda sent: _sturdiest(sent, way, lanes, max_lanes, group_seconds, deadline),
            workload,
            way,
        )

    return with_hosts(plan, workload, network)


def _sturdiest(
    workload: Workload,
    network: Network,
    lanes: int | None,
    max_lanes: int,
    group_seconds: float,
    deadline: float,
) -> Schedule:
    worlds = [scaled(network, *factors) for factors in SCENARIOS]
    total = workload.bytes
    optimum = solve(workload, network, "optimal", lanes, max_lanes=max_lanes)
    most, candidates = lanes or max_lanes, []
    for scenario, share in CANDIDATES:
        if time.monotonic() < deadline:
            cap = total // share + 1
            found = solve(workload, worlds[scenario], "optimal", most, max_group_bytes=cap)
            candidates.append(dealt(found, most))

    def cost(schedule: Schedule) -> float:
        slowed = _slowed(workload, group_seconds * len(schedule.transfers))
        return statistics.mean(_stalled_step(schedule, slowed, world) for world in worlds)

    best = min([*candidates, optimum if optimum.lanes == 1 else dealt(optimum, most)], key=cost)
    return replace(
        best,
        step_seconds=simulate(best, workload, network).step_seconds,
        lower_bound_seconds=optimum.lower_bound_seconds,
    )


def _stalled_step(schedule: Schedule, workload: Workload, network: Network) -> float:
    """The step with its worst stall, of which the link makes up as much as it would idle later."""
    timeline = simulate(schedule, workload, network)
    due, worst = timeline.step_seconds - workload.update_seconds, 0.0
    for transfer, span in zip(schedule.transfers[::-1], timeline.transfers[::-1], strict=True):
        seconds = network.link(transfer.bytes)
        if len(transfer.slices) > 1:
            worst = max(worst, STALL_SHARE * seconds - max(due - span.end_seconds, 0.0))
        due -= seconds
    return timeline.step_seconds + worst


def _slowed(workload: Workload, seconds: float) -> Workload:
    start, stretch = workload.forward_seconds, seconds / (workload.backward_seconds or 1)
    gradients = tuple(
        replace(g, ready_seconds=g.ready_seconds + max(g.ready_seconds - start, 0) * stretch)
        for g in workload.gradients
    )
    backward = workload.backward_seconds * (1 + stretch)
    return replace(workload, gradients=gradients, backward_seconds=backward)


def scaled(network: Network, start_up: float, rest: float) -> Network:
    alone = scaled_curve(network.alone, start_up, rest)
    latency = network.latency_seconds * start_up + network.link.seconds[0] * max(start_up - rest, 0)
    return Network(latency, alone, scaled_curve(network.link, rest, rest), network.ranks)
