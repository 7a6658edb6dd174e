"""Chooses which passes of the dynamic program to run, and the number of lanes.

Beams and relaxed passes take turns, ever wider, until the best plan is close enough to the bound
or the budget is spent. The budget counts work, not time, so every machine finds the same plan.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ascwfbp.solver.consolidate import consolidate
from ascwfbp.solver.problem import Plan, Problem
from ascwfbp.solver.sweep import Pass, Sweep, sweep

TOLERANCE = 1e-3  # The gap to prove, and the price worth paying for fewer lanes.
EXACT_GRADIENTS = 64  # Up to here the search goes on until the gap is closed.

_GOAL = 0.98 * TOLERANCE
_WORK_AT_600 = 40e6
_ALL_CUTS = 2000
_FIRST = Pass(2, relax=False, link_weight=4)
_LADDER = (
    Pass(6, relax=True),
    Pass(8, relax=False, link_weight=4),
    Pass(24, relax=True),
    Pass(24, relax=False, link_weight=2),
    Pass(96, relax=True),
    Pass(96, relax=False, link_weight=2),
    Pass(4096, relax=True),
)


@dataclass
class _Attempt:
    """The search on one number of lanes."""

    lanes: int
    plan: Plan
    bound_seconds: float
    beam: Sweep


def search(
    problem: Problem, seeds: list[list[int]], lanes: int | None, max_lanes: int
) -> tuple[Plan, float]:
    """The best plan found, and a step time that no plan on `lanes or max_lanes` lanes beats.

    The plan is at least as fast as each grouping in `seeds` that the problem allows, but for the
    tolerance spent on fewer lanes.
    """
    searcher = _Searcher(problem, seeds)
    chosen = widest = searcher.begin(lanes or max_lanes)
    searcher.tighten(widest, searcher.goal)
    if lanes is None:
        chosen = searcher.fewest_lanes(widest)
    return consolidate(problem, chosen.plan, chosen.lanes, chosen.beam), widest.bound_seconds


class _Searcher:
    def __init__(self, problem: Problem, seeds: list[list[int]]) -> None:
        self.problem = problem
        self.seeds = [stops for stops in (problem.fullest_stops(), *seeds) if problem.allows(stops)]
        self.cuts = _cuts(problem)
        self.goal = 0.0 if problem.count <= EXACT_GRADIENTS else _GOAL
        self.work_left = _WORK_AT_600 * max(1.0, problem.count / 600) ** 0.5

    def begin(self, lanes: int, ceiling: float = math.inf) -> _Attempt:
        """Start from the seeds and a narrow beam, which run whatever the budget."""
        plans = [self.problem.plan(stops, lanes) for stops in self.seeds]
        plan = min(plans, key=lambda plan: (plan.step_seconds, len(plan.stops)))
        beam = sweep(self.problem, lanes, _FIRST, min(plan.step_seconds, ceiling), cuts=self.cuts)
        attempt = _Attempt(lanes, plan, self.problem.floor(lanes), beam)
        self._learn(attempt, beam)
        return attempt

    def tighten(self, attempt: _Attempt, goal: float) -> None:
        """Bring the plan and the bound within `goal` of each other."""
        for style in _LADDER:
            step = attempt.plan.step_seconds
            if _within(step, attempt.bound_seconds, goal):
                return
            self._run(attempt, style, step / (1 + goal) if style.relax else step)

    def fewest_lanes(self, widest: _Attempt) -> _Attempt:
        """The fewest lanes within the tolerance of the best, without giving up a proven gap."""
        ceiling = widest.plan.step_seconds * (1 + TOLERANCE)
        proven = _within(widest.plan.step_seconds, widest.bound_seconds, TOLERANCE)
        self.seeds.append(widest.plan.stops)
        for lanes in range(1, min(widest.lanes, self.problem.count + 1)):
            if self.problem.floor(lanes) > ceiling:
                continue
            attempt = self.begin(lanes, ceiling)
            # Passes cost a large input too much to climb the whole ladder on each number of lanes.
            for style in _LADDER[: 2 if self.goal else None]:
                if attempt.plan.step_seconds > ceiling > attempt.bound_seconds:
                    self._run(attempt, style, ceiling)
            if attempt.plan.step_seconds > ceiling:
                continue
            if not self.goal:
                self.tighten(attempt, 0.0)
            step = attempt.plan.step_seconds
            for style in _LADDER[:3:2]:
                if proven and step > widest.bound_seconds * (1 + TOLERANCE):
                    self._run(widest, style, step / (1 + _GOAL))
            if not proven or step <= widest.bound_seconds * (1 + TOLERANCE):
                return attempt
        return widest

    def _run(self, attempt: _Attempt, style: Pass, cutoff_seconds: float) -> None:
        if self.work_left <= 0:
            return
        found = sweep(
            self.problem,
            attempt.lanes,
            style,
            cutoff_seconds,
            cuts=None if style.relax else self.cuts,  # A proof has to consider every cut.
            max_work=self.work_left,
        )
        if found.stops and not style.relax:
            attempt.beam = found
        self._learn(attempt, found)

    def _learn(self, attempt: _Attempt, found: Sweep) -> None:
        self.work_left -= found.work
        attempt.bound_seconds = max(attempt.bound_seconds, found.bound_seconds)
        if found.stops:
            plan = self.problem.plan(found.stops, attempt.lanes)
            if plan.step_seconds < attempt.plan.step_seconds:
                attempt.plan = plan


def _within(step: float, bound: float, gap: float) -> bool:
    return step <= bound * (1 + gap + 1e-12)


def _cuts(problem: Problem) -> list[int] | None:
    """Where a beam may cut a long workload: evenly in bytes and in time, and near both ends."""
    count = problem.count
    if count <= _ALL_CUTS:
        return None
    shares = np.linspace(0, 1, _ALL_CUTS // 4)
    by_bytes = problem.sent.searchsorted(shares * problem.sent[-1])
    by_time = problem.ready.searchsorted(problem.ready[1] + shares * np.ptp(problem.ready[1:]))
    ends = np.geomspace(1, count, _ALL_CUTS // 8).astype(np.intp)
    # Cutting just before a mark sets apart a large tensor, or leaves before a long pause.
    cuts = [by_bytes, by_bytes - 1, by_time - 1, ends, count - ends, problem.fullest_stops()]
    chosen: list[int] = np.unique(np.concatenate(cuts).clip(1, count)).tolist()
    return chosen
