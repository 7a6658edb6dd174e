"""Splits a measured step into its parts, and names the one that costs most."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from ascwfbp.profiler.observation import Observation
from ascwfbp.report.what_if import Job

# A loss below this share of the step is not called its cause.
NOTABLE_SHARE = 0.15
# Ranks whose compute differs by less than this factor are taken to be alike.
SLOW_FACTOR = 1.1
# A wait of up to this many times the transfers' simulated length is put down to the link.
LINK_TOLERANCE = 2.0


@dataclass(frozen=True)
class Diagnosis:
    """Compute, lag, exposed and unexplained seconds add up to the step."""

    cause: str
    slowest_rank: int
    slowness: float  # The slowest rank's compute over a typical rank's.
    slow_ranks: int
    step_seconds: float
    compute_seconds: float
    lag_seconds: float
    exposed_seconds: float
    unexplained_seconds: float
    hidden_seconds: float


def diagnose(observation: Observation, job: Job) -> Diagnosis:
    computes, step = observation.rank_compute_seconds, observation.step_seconds
    slowest, typical = max(computes), statistics.median_low(computes)
    slowness = slowest / typical if typical else 1.0

    blocked = min(observation.wait_seconds, step)
    # Compute may have sped up since the profile, by at least the seconds that this rank has gained.
    slowest_now = slowest - max(min(computes) - (step - blocked), 0.0)
    # A fast rank's wait includes the slowest one's lag. What even that one waits for is the link.
    waited = min(max(step - slowest_now, 0.0), blocked)
    exposed = waited if waited <= LINK_TOLERANCE * job.busy_seconds else job.busy_seconds
    lag = (step - waited) * (1 - 1 / slowness)

    # Behind a full link, a rank's lag costs less than its length.
    losses = {"link": exposed, "unknown": waited - exposed, "rank": 0.0}
    if slowness >= SLOW_FACTOR:
        even = job.with_compute(1 / slowness, 1 / slowness)
        losses["rank"] = min(lag, job.timeline.step_seconds - even.timeline.step_seconds)
    largest = max(losses, key=lambda cause: losses[cause])
    return Diagnosis(
        cause=largest if losses[largest] > NOTABLE_SHARE * step else "compute",
        slowest_rank=computes.index(slowest),
        slowness=slowness,
        slow_ranks=sum(seconds >= SLOW_FACTOR * typical for seconds in computes),
        step_seconds=step,
        compute_seconds=step - waited - lag,
        lag_seconds=lag,
        exposed_seconds=exposed,
        unexplained_seconds=waited - exposed,
        hidden_seconds=max(job.busy_seconds - exposed, 0.0),
    )
