"""What the planner tells of its plans."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

from ascwfbp.base.text import count_text, size_text
from ascwfbp.solver import Network, Schedule, Workload
from ascwfbp.solver.wire import sent_bytes


def of_network(interface: str, transport: str, network: Network) -> str:
    way = network.by_hosts
    return (
        f"{network.ranks} ranks on {interface} over {transport}: an all-reduce "
        f"starts in {network.alone.seconds[0] * 1e3:.2f} ms and moves "
        f"{network.link.bytes_per_second / 1e6:.0f} MB/s"
    ) + (f", or {way.link.bytes_per_second / 1e6:.0f} MB/s by {way.hosts} hosts" if way else "")


def of_plan(step: int, schedule: Schedule, workload: Workload) -> Iterator[str]:
    count, total, size = len(workload.gradients), workload.bytes, sent_bytes(schedule, workload)
    sent = f", sent as {size_text(size)}" * (size < total)
    yield (
        f"from step {step}, {schedule.strategy} schedule: {count_text(count, 'gradient')} "
        f"({size_text(total)}{sent}) in {schedule.outline}"
    )
    yield (
        f"predicted step {(schedule.step_seconds or 0) * 1e3:.1f} ms, lower bound "
        f"{(schedule.lower_bound_seconds or 0) * 1e3:.1f} ms"
    )


def of_race(
    step: int, winner: int, candidates: Sequence[Schedule], seconds: Sequence[float]
) -> Iterator[str]:
    for number, (plan, time) in enumerate(zip(candidates, seconds, strict=True), 1):
        yield f"candidate {number} took {time * 1e3:.1f} ms: {plan.strategy}, {plan.outline}"
    tie = ", as none was clearly faster" if seconds[winner] > min(seconds) else ""
    yield f"tuning is finished: from step {step}, candidate {winner + 1}{tie}"


def warn_of_no_overlap(candidates: Sequence[Schedule]) -> None:
    if not any(plan.overlaps for plan in candidates):
        warnings.warn(
            "overlap= has no effect, since on this link the planner finds nothing to gain by it.",
            stacklevel=2,
        )
