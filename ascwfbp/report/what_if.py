"""A job as the simulator sees it, and the same job with one thing changed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from ascwfbp.solver import (
    STRATEGIES,
    Curve,
    Gradient,
    Network,
    Schedule,
    Timeline,
    Workload,
    cycle_lower_bound,
    lower_bound,
    simulate,
    solve,
    solve_cycle,
)
from ascwfbp.solver.baselines import bucket_stops
from ascwfbp.solver.cycle.bounds import sharded_lower_bound
from ascwfbp.solver.extrapolate import with_batch, with_share
from ascwfbp.solver.rows import as_sent
from ascwfbp.solver.wire import as_coded, in_format

BASELINES = STRATEGIES[1:]
QUICK = ("single", "mg-wfbp", "asc-wfbp")
SEARCHED_GRADIENTS = 48


@dataclass(frozen=True)
class Job:
    schedule: Schedule
    workload: Workload
    network: Network

    @cached_property
    def timeline(self) -> Timeline:
        return simulate(self.schedule, self.workload, self.network)

    @property
    def baselines(self) -> dict[str, Schedule]:
        return {name: solve(self.workload, self.network, name) for name in BASELINES}

    @cached_property
    def best_seconds(self) -> float:
        """The step under the schedule or a quick new plan: a search would take too long here."""
        steps = (solve(self.workload, self.network, name).step_seconds or 0.0 for name in QUICK)
        return min(self.timeline.step_seconds, *steps)

    @property
    def bound_seconds(self) -> float:
        if self.schedule.sharded:
            return sharded_lower_bound(*self._as_coded, self.schedule.overlaps)
        bound = cycle_lower_bound if self.schedule.overlaps else lower_bound
        return bound(*self._as_coded)

    @property
    def busy_seconds(self) -> float:
        """For how much of a step at least one transfer is travelling."""
        total = reached = 0.0
        spans = self.timeline.transfers + self.timeline.gathers
        for span in sorted(spans, key=lambda span: span.start_seconds):
            total += max(span.end_seconds - max(span.start_seconds, reached), 0.0)
            reached = max(reached, span.end_seconds)
        return total

    def overlapped_seconds(self) -> float:
        """The step under `overlap=`, planned on fused neighbours so that the search is short.

        Without that option nobody has timed forward, so it is taken to mirror backward.
        """
        tables = {t.tensors[0] for t in self.schedule.transfers if t.is_rows}
        coded, network = self._as_coded
        was, fused = as_sent(coded, network, tables), []
        sizes = [gradient.bytes for gradient in was.gradients]
        for start, stop in pairwise([0, *bucket_stops(sizes, was.bytes // SEARCHED_GRADIENTS)]):
            run = was.gradients[start:stop]
            ready = run[-1].ready_seconds
            left = max(was.compute_seconds - ready, 0.0) / (was.backward_seconds or 1)
            size = sum(gradient.bytes for gradient in run)
            fused.append(Gradient(run[-1].name, size, ready, left * was.forward_seconds))
        workload, shard = replace(was, gradients=tuple(fused)), self.schedule.sharded
        return solve_cycle(workload, network, 2, shard=shard).step_seconds or 0.0

    def with_compute(self, factor: float, update_factor: float) -> Job:
        update = self.workload.update_seconds * update_factor
        workload = replace(with_batch(self.workload, factor), update_seconds=update)
        return replace(self, workload=workload)

    def with_bandwidth(self, factor: int) -> Job:
        return replace(self, network=with_share(self.network, 1 / factor))

    def with_half_the_latency(self) -> Job:
        def lower(curve: Curve) -> Curve:
            return Curve(curve.bytes, tuple(s - curve.seconds[0] / 2 for s in curve.seconds))

        def change(was: Network) -> Network:
            return Network(was.latency_seconds / 2, lower(was.alone), lower(was.link), was.ranks)

        return replace(self, network=self.network.changed(change))

    def in_format(self, wire: str) -> Job:
        return replace(self, schedule=in_format(self.schedule, wire, self.network))

    @property
    def _as_coded(self) -> tuple[Workload, Network]:
        """As if every group had the narrowest of the schedule's formats."""
        if not (formats := list(self.schedule.formats)):
            return self.workload, self.network
        return as_coded(self.workload, self.network, formats[-1], self.schedule.sharded)
