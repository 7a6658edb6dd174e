"""The few schedules that a job times against each other before it keeps one."""

from __future__ import annotations

from dataclasses import replace

from ascwfbp.solver.baselines import buckets
from ascwfbp.solver.bounds import lower_bound
from ascwfbp.solver.cycle.solve import solve_cycle
from ascwfbp.solver.network import Network
from ascwfbp.solver.robust import dealt, scaled, solve_robustly
from ascwfbp.solver.schedule import Schedule
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.split import split_large
from ascwfbp.solver.strategies import solve
from ascwfbp.solver.workload import Workload

LEAST_CAP_BYTES = 1 << 20


def shortlist(
    workload: Workload,
    network: Network,
    strategy: str,
    lanes: int | None,
    *,
    max_lanes: int,
    overlap: bool,
    shard: bool,
    budget_seconds: float,
) -> list[Schedule]:
    """At most four, with the cost model's favourite first and plain buckets last.

    They differ where the model is least sure: in how many groups there are, and in how much of
    the traffic waits for the next forward. A strategy other than "optimal" has no rivals.
    """
    if strategy != "optimal":
        named = solve(workload, network, strategy, lanes)
        if not shard:
            return [named]
        return [_timed(sharded(named, overlap), workload, network, None)]
    most = lanes or max_lanes
    # A small all-reduce that runs beside others is all processor time, which backward then lacks.
    group_seconds = network.link.seconds[0]

    def cap(share: int) -> int:
        return max(workload.bytes // share, LEAST_CAP_BYTES)

    def cycle(count: int) -> Schedule:
        plan = solve_cycle(
            workload,
            network,
            count,
            shard=shard,
            overlap=overlap,
            max_group_bytes=cap(12),
            group_seconds=group_seconds,
        )
        # What the model awaits for free in step() may be late, and forward is the place to wait.
        return dealt(_deferred(plan) if plan.overlaps else plan, count)

    def plain_buckets(share: int) -> Schedule:
        sizes = [(gradient.name, gradient.bytes) for gradient in workload.gradients]
        return split_large(buckets(sizes, cap(share), most), 2 * cap(share), most)

    if shard or overlap:
        # Lanes share the link evenly, so each one more slows the group that forward needs first.
        plans = [cycle(count) for count in ([lanes] if lanes else [2, most if shard else 1])]
        bound = plans[0].lower_bound_seconds
    if shard:
        plans.append(sharded(plain_buckets(12), overlap))
    else:
        robust = solve_robustly(
            workload,
            network,
            lanes,
            max_lanes=max_lanes,
            group_seconds=group_seconds,
            budget_seconds=budget_seconds,
        )
        same_step = split_large(robust, cap(8), most) if most > 1 else robust
        if overlap and plans[0].overlaps:
            plans += [same_step, plain_buckets(16)]
        else:
            few = solve(workload, scaled(network, 4.0, 1.15), "optimal", most)
            plans = [same_step, dealt(few, most), plain_buckets(12), plain_buckets(28)]
            bound = bound if overlap else lower_bound(workload, network)
    distinct = {plan.transfers: plan for plan in reversed(plans)}
    return [
        _timed(plan, workload, network, bound) for plan in plans if distinct[plan.transfers] is plan
    ]


def sharded(schedule: Schedule, overlap: bool = False) -> Schedule:
    """The same groups as reduce-scatters. With `overlap`, forward waits for the new weights."""
    transfers = tuple(replace(t, collective="reduce_scatter") for t in schedule.transfers)
    schedule = Schedule(transfers, schedule.strategy)
    return _deferred(schedule) if overlap else schedule


def _deferred(schedule: Schedule) -> Schedule:
    transfers = tuple(replace(t, needed_at="forward") for t in schedule.transfers)
    return replace(schedule, transfers=transfers)


def _timed(plan: Schedule, workload: Workload, network: Network, bound: float | None) -> Schedule:
    step = simulate(plan, workload, network).step_seconds
    return replace(plan, step_seconds=step, lower_bound_seconds=bound)
