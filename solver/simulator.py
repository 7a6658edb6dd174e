"""Times any schedule. This recurrence is the definition of the cost model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ascwfbp.solver import checks
from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule
from ascwfbp.solver.workload import Workload


@dataclass(frozen=True)
class Span:
    """When a transfer was packed, issued and finished, from the start of the step."""

    ready_seconds: float
    start_seconds: float
    end_seconds: float


@dataclass(frozen=True)
class Timeline:
    """One span for each transfer of a schedule, and the time of the whole step."""

    transfers: tuple[Span, ...]
    step_seconds: float


def simulate(schedule: Schedule, workload: Workload, network: Network) -> Timeline:
    """Time a step. The schedule must send the workload's gradients, in any slices and order."""
    _check_match(schedule, workload)
    ready_at = {gradient.name: gradient.ready_seconds for gradient in workload.gradients}
    sizes = np.array([transfer.bytes for transfer in schedule.transfers], dtype=np.float64)
    costs = zip(
        schedule.transfers,
        (workload.pack_seconds_per_byte * sizes).tolist(),
        network.alone(sizes).tolist(),
        network.link(sizes).tolist(),
        strict=True,
    )
    free = [0.0] * schedule.lanes
    start = link_free = 0.0
    spans = []
    for transfer, pack, alone, link in costs:
        ready = max(ready_at[part.tensor] for part in transfer.slices) + pack
        start = max(ready, free[transfer.lane], start)
        link_free = max(link_free, start + network.latency_seconds) + link
        free[transfer.lane] = max(link_free, start + alone)
        spans.append(Span(ready, start, free[transfer.lane]))
    return Timeline(tuple(spans), max(workload.compute_seconds, *free) + workload.update_seconds)


def _check_match(schedule: Schedule, workload: Workload) -> None:
    sent = schedule.tensor_bytes
    for gradient in workload.gradients:
        size = sent.pop(gradient.name, None)
        if size is None and gradient.bytes:
            raise ValueError(f"the schedule never sends {checks.show(gradient.name)}")
        if size is not None and size != gradient.bytes:
            raise ValueError(
                f"{checks.show(gradient.name)} has {size} bytes in the schedule and "
                f"{gradient.bytes} in the workload"
            )
    if sent:
        raise ValueError(f"the workload has no gradient {checks.show(next(iter(sent)))}")
