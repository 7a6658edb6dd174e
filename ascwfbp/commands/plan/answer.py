"""Solves what `ascwfbp plan` is asked, and sets the other strategies beside it."""

from __future__ import annotations

from dataclasses import dataclass

from ascwfbp.commands.plan.inputs import Inputs
from ascwfbp.commands.plan.stock_ddp import Settings, nearest_settings
from ascwfbp.solver import (
    STRATEGIES,
    Network,
    Schedule,
    Timeline,
    Workload,
    check_strategy,
    simulate,
    solve,
    solve_cycle,
)
from ascwfbp.solver.wire import check_wire, with_wire


@dataclass(frozen=True)
class Request:
    strategy: str
    lanes: int | None
    overlap: bool
    shard: bool
    wire: str = "exact"

    def __post_init__(self) -> None:
        check_strategy(self.strategy)
        check_wire(self.wire)
        if (self.overlap or self.shard) and self.strategy != "optimal":
            raise ValueError("--overlap and --shard search for their plan: leave out --strategy")

    @property
    def name(self) -> str:
        name = "+".join(["shard"] * self.shard + ["overlap"] * self.overlap) or self.strategy
        return name if self.wire == "exact" else f"{name}+{self.wire}"


@dataclass(frozen=True)
class Answer:
    """`compared` starts with the plan itself. `given_seconds` is its step without the what-ifs."""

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
    def name(self) -> str:
        return next(iter(self.compared))

    def waiting_seconds(self, schedule: Schedule) -> float:
        """For how much of a step nothing is computed."""
        timeline = simulate(schedule, self.inputs.workload, self.inputs.network)
        return sum(end - start for start, end in timeline.waits)

    @property
    def throughput_ratio(self) -> float | None:
        """Samples per second with the what-ifs, over those without."""
        step = self.step_seconds
        return self.inputs.work * self.given_seconds / step if step else None


def answer(request: Request, given: Inputs, asked: Inputs) -> Answer:
    workload, network = asked.workload, asked.network
    schedule = _plan(request, asked)
    compared = {request.name: schedule}
    for name in STRATEGIES:
        if name not in compared:
            compared[name] = _plan(Request(name, request.lanes, False, False), asked)
    ddp = nearest_settings(workload, network)
    compared["ddp default"] = ddp.default
    if ddp.bucket_cap_mb:
        compared[f"ddp cap {ddp.bucket_cap_mb}"] = ddp.with_cap
    compared["ddp cap list"] = ddp.with_list
    before = _plan(request, given) if asked.changes else schedule
    notes = [*asked.notes, *asked.unmeasured([t.sent_bytes or t.bytes for t in schedule.transfers])]
    if request.overlap and not workload.forward_seconds:
        notes.append("the layers have no forward times, so --overlap has no forward to hide behind")
    elif request.overlap and workload.reads == "values" and not request.shard:
        notes.append("the script reads its gradients before each update, which rules --overlap out")
    elif request.overlap and not schedule.overlaps:
        notes.append("--overlap gains nothing here, so this plan ends within its step")
    if schedule.formats and not workload.codecs:
        notes.append("the layers are taken to be float32, and coding them to take no time")
    timeline = simulate(schedule, workload, network)
    return Answer(asked, schedule, timeline, compared, ddp, before.step_seconds or 0.0, notes)


def _plan(request: Request, inputs: Inputs) -> Schedule:
    def plan(workload: Workload, network: Network) -> list[Schedule]:
        job, lanes = (workload, network), request.lanes
        if request.overlap or request.shard:
            return [solve_cycle(*job, lanes, shard=request.shard, overlap=request.overlap)]
        return [solve(*job, request.strategy, lanes)]

    job = inputs.workload, inputs.network
    if request.wire == "exact" and request.strategy != "optimal":
        return plan(*job)[0]
    return with_wire(plan, *job, request.wire, request.shard)[0]
