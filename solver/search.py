"""Chooses which passes of the dynamic program to run, and the number of lanes."""

from __future__ import annotations

from ascwfbp.solver.problem import Plan, Problem
from ascwfbp.solver.sweep import sweep


def search(problem: Problem, lanes: int | None, max_lanes: int) -> tuple[Plan, float]:
    """The best plan found, and a step time that no plan on these lanes can beat."""
    width = 10_000 if problem.count <= 16 else 4
    plans, bound = [], 0.0
    for count in [lanes] if lanes else range(1, max_lanes + 1):
        plan = problem.plan(list(range(1, problem.count + 1)), count)
        found = sweep(problem, count, width, plan.step_seconds)
        plans.append(problem.plan(found.stops, count) if found.stops else plan)
        bound = max(problem.floor(count), found.bound_seconds)
    best = min(plan.step_seconds for plan in plans)
    return next(plan for plan in plans if plan.step_seconds <= best * 1.001), bound
