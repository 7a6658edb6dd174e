"""What a running job has measured about itself. Reports are made from this alone."""

from __future__ import annotations

from dataclasses import dataclass

from ascwfbp.solver import Network, Schedule, Span, Workload


@dataclass(frozen=True)
class Trace:
    """One real step on one rank, in seconds from the return of the previous `step()`."""

    backward_start_seconds: float  # When the first gradient arrived.
    backward_end_seconds: float
    step_seconds: float
    transfers: tuple[Span, ...]  # One for each of the schedule's. May end after the step does.
    gathers: tuple[Span, ...]  # The all-gather of each, or an empty span, if any has one.
    waits: tuple[tuple[float, float], ...]  # While the training thread was blocked on a lane.


@dataclass(frozen=True)
class Observation:
    """The profile is the typical step of the slowest rank, taken while gradients travelled."""

    schedule: Schedule  # In force.
    workload: Workload
    network: Network
    hosts: tuple[str, ...]  # One for each rank.
    interface: str
    transport: str
    rank_compute_seconds: tuple[float, ...]  # Each rank's profiled step, less its waits on lanes.
    step_seconds: float  # This rank's recent steps: the median.
    wait_seconds: float  # The part of such a step that this rank was blocked on lanes.
    trace: Trace | None  # A step under `schedule`, once one has been traced.
    trials: tuple[tuple[Schedule, float], ...]  # Each candidate timed so far, and its seconds.
    settled: bool  # Whether the choice among the candidates has been made.
    step: int  # Steps taken so far.
    overlap: bool  # Whether the optimizer was given overlap=.
    shard: bool
    wire: str = "exact"  # As the optimizer was given it.
    reader: str = ""  # What reads the gradients' values before most updates, if anything does.
    jitter_seconds: float = 0.0  # What the forecast adds to the simulation.
    rounds_per_step: int = 1  # Every "step" above is really one round.
