"""Solves what `ascwfbp plan` is asked, and sets the other strategies beside it."""

from __future__ import annotations

from dataclasses import dataclass

from ascwfbp.solver import STRATEGIES, Schedule, Timeline, simulate, solve
from ascwfbp.tools.plan_inputs import Inputs
from ascwfbp.tools.stock_ddp import Settings, nearest_settings


@dataclass(frozen=True)
class Request:
    strategy: str
    lanes: int | None


@dataclass(frozen=True)
class Answer:
    """`compared` includes `schedule`. `given_seconds` is its step without the what-ifs."""

    inputs: Inputs
    schedule: Schedule
    timeline: Timeline
    compared: dict[str, Schedule]
    ddp: Settings
    given_seconds: float
    notes: list[str]

    @property
    def step_seconds(self) -> float:
        return self.timeline.step_seconds

    @property
    def throughput_ratio(self) -> float | None:
        """Samples per second with the what-ifs, over those without."""
        step = self.step_seconds
        return self.inputs.work * self.given_seconds / step if step else None


def answer(request: Request, given: Inputs, asked: Inputs) -> Answer:
    workload, network = asked.workload, asked.network
    schedule = _plan(request, asked)
    compared = {schedule.strategy: schedule}
    for name in STRATEGIES:
        if name not in compared:
            compared[name] = solve(workload, network, name, request.lanes)
    ddp = nearest_settings(workload, network)
    compared["ddp default"] = ddp.default
    if ddp.bucket_cap_mb:
        compared[f"ddp cap {ddp.bucket_cap_mb}"] = ddp.with_cap
    compared["ddp cap list"] = ddp.with_list
    before = _plan(request, given) if asked.changes else schedule
    notes = [*asked.notes, *asked.unmeasured([t.bytes for t in schedule.transfers])]
    timeline = simulate(schedule, workload, network)
    return Answer(asked, schedule, timeline, compared, ddp, before.step_seconds or 0.0, notes)


def _plan(request: Request, inputs: Inputs) -> Schedule:
    return solve(inputs.workload, inputs.network, request.strategy, request.lanes)
