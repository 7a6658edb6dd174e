"""What a job's profiled steps say about its later ones, beyond the cost model."""

from __future__ import annotations

from dataclasses import replace

from ascwfbp.solver import Network, Schedule, Workload, simulate
from ascwfbp.solver.extrapolate import with_backward
from ascwfbp.solver.simulator import bytes_beside_backward

MOST_JITTER = 0.1  # Of a step. More is likelier a passing disturbance.


def with_sending(workload: Workload, network: Network, preempted_seconds: float) -> Workload:
    """That time is put down to the bytes that the link can carry during backward."""
    wire = network.link(workload.bytes)
    beside = workload.bytes * min(workload.backward_seconds / wire, 1.0) if wire else 0.0
    return replace(workload, send_seconds_per_byte=preempted_seconds / beside if beside else None)


def jitter_seconds(
    measured_seconds: float, schedule: Schedule, workload: Workload, network: Network
) -> float:
    """What a step under that schedule took beyond its simulation.

    The network was timed on idle cores, and with ranks that began together.
    """
    simulated = simulate(schedule, workload, network).step_seconds
    return min(max(measured_seconds - simulated, 0.0), MOST_JITTER * simulated)


def crowding_seconds(
    preempted_seconds: float,
    profiled: Schedule,
    plan: Schedule,
    workload: Workload,
    network: Network,
) -> float:
    """What a step loses if the plan sends more during backward than the profiled schedule did.

    A tied table, for one, no longer travels last. A profile that sent little there says little of
    the cost, so that at most doubles.
    """
    before, after = (bytes_beside_backward(s, workload, network) for s in (profiled, plan))
    if not (0 < before < after and workload.backward_seconds):
        return 0.0
    more = preempted_seconds * min(after / before - 1, 1.0)
    slower = with_backward(workload, 1 + more / workload.backward_seconds)
    then, now = (simulate(plan, job, network).step_seconds for job in (workload, slower))
    return max(now - then, 0.0)
