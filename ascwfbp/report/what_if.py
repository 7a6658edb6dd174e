"""A job as the simulator sees it, and the same job with one thing changed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ascwfbp.solver import (
    STRATEGIES,
    Curve,
    Network,
    Schedule,
    Timeline,
    Workload,
    lower_bound,
    simulate,
    solve,
)

BASELINES = STRATEGIES[1:]


@dataclass(frozen=True)
class Job:
    schedule: Schedule
    workload: Workload
    network: Network

    @cached_property
    def timeline(self) -> Timeline:
        return simulate(self.schedule, self.workload, self.network)

    @cached_property
    def baselines(self) -> dict[str, Schedule]:
        return {name: solve(self.workload, self.network, name) for name in BASELINES}

    @cached_property
    def best_seconds(self) -> float:
        """The step under the schedule or the best baseline: a search would take too long here."""
        steps = (schedule.step_seconds or 0.0 for schedule in self.baselines.values())
        return min(self.timeline.step_seconds, *steps)

    @property
    def bound_seconds(self) -> float:
        return lower_bound(self.workload, self.network)

    @property
    def busy_seconds(self) -> float:
        """For how much of a step at least one transfer is travelling."""
        total = reached = 0.0
        for span in sorted(self.timeline.transfers, key=lambda span: span.start_seconds):
            total += max(span.end_seconds - max(span.start_seconds, reached), 0.0)
            reached = max(reached, span.end_seconds)
        return total

    def with_compute(self, factor: float, update_factor: float) -> Job:
        was = self.workload
        gradients = tuple(
            replace(
                g, ready_seconds=g.ready_seconds * factor, needed_seconds=g.needed_seconds * factor
            )
            for g in was.gradients
        )
        workload = replace(
            was,
            gradients=gradients,
            forward_seconds=was.forward_seconds * factor,
            backward_seconds=was.backward_seconds * factor,
            update_seconds=was.update_seconds * update_factor,
        )
        return replace(self, workload=workload)

    def with_bandwidth(self, factor: int) -> Job:
        """Each message costs what one `factor` times smaller did."""

        def stretch(curve: Curve) -> Curve:
            return Curve(tuple(size * factor for size in curve.bytes), curve.seconds)

        was = self.network
        return replace(self, network=replace(was, alone=stretch(was.alone), link=stretch(was.link)))

    def with_half_the_latency(self) -> Job:
        def lower(curve: Curve) -> Curve:
            return Curve(curve.bytes, tuple(s - curve.seconds[0] / 2 for s in curve.seconds))

        was = self.network
        network = Network(was.latency_seconds / 2, lower(was.alone), lower(was.link), was.ranks)
        return replace(self, network=network)

    def with_fewer_bytes(self, factor: int) -> Job:
        """Compressed gradients. The cast is charged as one more pass like packing."""
        packing = 2 * self.workload.pack_seconds_per_byte
        workload = replace(self.workload, pack_seconds_per_byte=packing)
        return replace(self.with_bandwidth(factor), workload=workload)
