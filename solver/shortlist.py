"""The few schedules that a job times against each other before it keeps one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ascwfbp.solver.baselines import buckets
from ascwfbp.solver.bounds import lower_bound
from ascwfbp.solver.cycle.bounds import cycle_lower_bound
from ascwfbp.solver.cycle.solve import solve_cycle
from ascwfbp.solver.halves import in_halves
from ascwfbp.solver.hosts import by_cheaper_way
from ascwfbp.solver.network import Network
from ascwfbp.solver.robust import scaled, solve_robustly
from ascwfbp.solver.rows import chosen_tables, with_rows
from ascwfbp.solver.schedule import MAX_LANES, Schedule
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.split import dealt, split_large, split_large_tensors
from ascwfbp.solver.strategies import solve
from ascwfbp.solver.workload import Workload

LEAST_CAP_BYTES = 1 << 20
MOST_GROUP_SECONDS = 0.002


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
    spare_lanes: bool = False,
) -> list[Schedule]:
    """At most four, with the cost model's favourite first and plain buckets last.

    They differ where the model is least sure: in how many groups there are, in how much of the
    traffic waits for the next forward, and in whether rows and reducing by hosts pay, which the
    last does without. A strategy other than "optimal" has no rivals. With `spare_lanes`, halves
    may have as many lanes again.
    """
    if strategy != "optimal":
        named = solve(workload, network, strategy, lanes)
        if not shard:
            return [named]
        return [_timed(sharded(named, overlap), workload, network, None)]
    makers = _Makers(workload, network.at_best(), lanes, max_lanes, budget_seconds)
    if shard:
        plans = [
            makers.cycle(count, shard, overlap) for count in makers.counts(makers.few, makers.most)
        ]
        bound = plans[0].lower_bound_seconds
        plans.append(sharded(makers.plain_buckets(12), overlap))
    else:
        plans = makers.overlapped(spare_lanes) if overlap else []
        bound = (cycle_lower_bound if plans else lower_bound)(workload, network)
        plans = plans or makers.same_step()
        if chosen_tables(workload, makers.network):
            plans[-1] = makers.plain_buckets(12)
    plans[:-1] = [by_cheaper_way(plan, workload, network) for plan in plans[:-1]]
    distinct = {plan.transfers: plan for plan in reversed(plans)}
    return [
        _timed(plan, workload, network, bound) for plan in plans if distinct[plan.transfers] is plan
    ]


@dataclass(frozen=True)
class _Makers:
    workload: Workload
    network: Network
    lanes: int | None
    max_lanes: int
    budget_seconds: float

    @property
    def most(self) -> int:
        return self.lanes or self.max_lanes

    @property
    def group_seconds(self) -> float:
        """A small all-reduce beside others is processor time, which backward lacks, or distance."""
        return min(self.network.link.seconds[0], MOST_GROUP_SECONDS)

    @property
    def few(self) -> int:
        return max(2 * self.max_lanes // 3, 2)

    def counts(self, *usual: int) -> tuple[int, ...]:
        return (self.lanes,) if self.lanes else usual

    def same_step(self) -> list[Schedule]:
        return self._with_rows(
            _Makers.robust,
            _Makers.few_groups,
            lambda makers: makers.plain_buckets(12),
            lambda makers: makers.plain_buckets(28),
        )

    def overlapped(self, spare_lanes: bool) -> list[Schedule]:
        """None at all if the model sees no gain in it."""
        makers: list[Callable[[_Makers], Schedule]]
        makers = [
            partial(_Makers.cycle, lanes=count) for count in self.counts(self.few, self.few // 2)
        ]
        if self.workload.reads == "norm":
            count = self.lanes or min(self.max_lanes * (1 + spare_lanes), MAX_LANES)
            makers = [
                partial(make, lanes=count) for make in (_Makers.cycle, _Makers.halved_buckets)
            ]
        plans = self._with_rows(*makers)
        if not plans[0].overlaps:
            return []
        return plans + self._with_rows(_Makers.robust, lambda makers: makers.plain_buckets(16))

    def few_groups(self) -> Schedule:
        few = solve(self.workload, scaled(self.network, 4.0, 1.15), "optimal", self.most)
        return dealt(few, self.most)

    def robust(self) -> Schedule:
        plan = solve_robustly(
            self.workload,
            self.network,
            self.lanes,
            max_lanes=self.max_lanes,
            group_seconds=self.group_seconds,
            budget_seconds=self.budget_seconds,
        )
        return split_large_tensors(plan, self._cap(8), self.most) if self.most > 1 else plan

    def cycle(self, lanes: int, shard: bool = False, overlap: bool = True) -> Schedule:
        """Lanes share the link evenly, so each more slows the group that forward needs first."""
        plan = solve_cycle(
            self.workload,
            self.network,
            lanes,
            shard=shard,
            overlap=overlap,
            max_group_bytes=self._cap(12),
            group_seconds=self.group_seconds,
        )
        if plan.halved:
            return plan
        # What the model awaits for free in step() may be late. Forward is the place to wait.
        return dealt(_deferred(plan) if plan.overlaps else plan, lanes)

    def halved_buckets(self, lanes: int) -> Schedule:
        return in_halves(self.plain_buckets(12), self.workload, self.network, lanes)

    def plain_buckets(self, share: int) -> Schedule:
        sizes = [(gradient.name, gradient.bytes) for gradient in self.workload.gradients]
        cap = self._cap(share)
        return split_large(buckets(sizes, cap, self.most), 2 * cap, self.most)

    def _with_rows(self, *makers: Callable[[_Makers], Schedule]) -> list[Schedule]:
        def plan(make: Callable[[_Makers], Schedule], sent: Workload) -> Schedule:
            return make(replace(self, workload=sent))

        return [with_rows(partial(plan, make), self.workload, self.network) for make in makers]

    def _cap(self, share: int) -> int:
        return max(self.workload.bytes // share, LEAST_CAP_BYTES)


def sharded(schedule: Schedule, overlap: bool = False) -> Schedule:
    """The same groups as reduce-scatters. With `overlap`, forward waits for the new weights."""
    transfers = tuple(
        replace(t, collective="reduce_scatter") if t.collective != "rows" else t
        for t in schedule.transfers
        if t.collective != "tied_rows"
    )
    schedule = Schedule(transfers, schedule.strategy)
    return _deferred(schedule) if overlap else schedule


def _deferred(schedule: Schedule) -> Schedule:
    transfers = tuple(replace(t, needed_at="forward") for t in schedule.transfers)
    return replace(schedule, transfers=transfers)


def _timed(plan: Schedule, workload: Workload, network: Network, bound: float | None) -> Schedule:
    step = simulate(plan, workload, network).step_seconds
    return replace(plan, step_seconds=step, lower_bound_seconds=bound)
