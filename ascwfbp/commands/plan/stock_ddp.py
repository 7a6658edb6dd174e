"""The settings that bring PyTorch's DistributedDataParallel nearest to a plan."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascwfbp.solver import Network, Schedule, Workload, simulate, solve
from ascwfbp.solver.baselines import whole_tensors
from ascwfbp.solver.rows import as_sent

MIB = 2**20
DEFAULT_CAPS_MB = (1, 25)  # Unless it is given a cap, DDP keeps its first bucket small.
_SINGLE_CAPS_MB = (25, 35, 15, 50, 10, 75, 100, 5, 200, 3, 2, 500, 1, 1000)  # Ties go to the first.
# A row of a table may be a weight and its bias, which DDP counts apart. Keep within the bias.
_SLACK_BYTES = 64


@dataclass(frozen=True)
class Settings:
    """Each schedule is the buckets that DDP makes, on one lane, with its simulated step."""

    default: Schedule
    bucket_cap_mb: int | None  # None if no cap beats the default.
    with_cap: Schedule
    bucket_cap_mb_list: list[float]
    with_list: Schedule


def nearest_settings(workload: Workload, network: Network) -> Settings:
    workload = as_sent(workload, network)  # DDP sends every table whole.

    def timed(caps_mb: Sequence[float]) -> Schedule:
        schedule = buckets(workload, caps_mb)
        return replace(schedule, step_seconds=simulate(schedule, workload, network).step_seconds)

    def step(schedule: Schedule) -> float:
        return round(schedule.step_seconds or 0.0, 9)

    capped = {cap: timed([cap]) for cap in _SINGLE_CAPS_MB}
    cap = min(capped, key=lambda cap: step(capped[cap]))
    default = timed(DEFAULT_CAPS_MB)
    # Timed as DDP would send them, the plan's groups may lose to a simpler setting.
    lists = map(caps_for, (solve(workload, network, "optimal", 1), capped[cap], default))
    caps = min(lists, key=lambda caps: step(timed(caps)))
    better = cap if step(capped[cap]) < step(default) else None
    return Settings(default, better, capped[cap] if better else default, caps, timed(caps))


def caps_for(schedule: Schedule) -> list[float]:
    """For each group, the shortest cap that only its last tensor reaches."""
    caps = []
    for transfer in schedule.transfers:
        if sizes := [part.bytes for part in transfer.slices if part.bytes]:
            above = transfer.bytes - min(sizes[-1], _SLACK_BYTES)
            tries = (round(transfer.bytes / MIB, digits) for digits in itertools.count())
            caps.append(next(cap for cap in tries if above < int(cap * MIB) <= transfer.bytes))
    return caps or [float(DEFAULT_CAPS_MB[-1])]


def buckets(workload: Workload, caps_mb: Sequence[float]) -> Schedule:
    """DDP's rule from its second step on: a bucket closes once it reaches its cap.

    The last cap repeats.
    """
    sizes = [(gradient.name, gradient.bytes) for gradient in workload.gradients]
    stops: list[int] = []
    held = 0
    for stop, (_, size) in enumerate(sizes, start=1):
        held += size
        if held >= int(caps_mb[min(len(stops), len(caps_mb) - 1)] * MIB) or stop == len(sizes):
            stops.append(stop)
            held = 0
    return Schedule(whole_tensors(sizes, stops, [0] * len(stops)), "ddp")
