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

    def cycle(world: Network, share: int) -> Schedule:
        return solve_cycle(
            workload,
            world,
            most,
            shard=shard,
            overlap=overlap,
            max_group_bytes=cap(share),
            group_seconds=group_seconds,
        )

    def plain_buckets(share: int) -> Schedule:
        sizes = [(gradient.name, gradient.bytes) for gradient in workload.gradients]
        return split_large(buckets(sizes, cap(share), most), 2 * cap(share), most)

    if shard or overlap:
        plans = [cycle(network, 10), cycle(scaled(network, 2.0, 1.1), 18)]
        bound = plans[0].lower_bound_seconds
        plans = [dealt(plan, most) for plan in plans]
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
    transfers = (
        replace(t, collective="reduce_scatter", needed_at="forward" if overlap else t.needed_at)
        for t in schedule.transfers
    )
    return Schedule(tuple(transfers), schedule.strategy)


def _timed(plan: Schedule, workload: Workload, network: Network, bound: float | None) -> Schedule:
    step = simulate(plan, workload, network).step_seconds
    return replace(plan, step_seconds=step, lower_bound_seconds=bound)
