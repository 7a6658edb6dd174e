"""The lines with which rank 0 tells of its plans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ascwfbp.solver import Network, Schedule


def of_network(interface: str, transport: str, network: Network) -> str:
    return (
        f"{network.ranks} ranks on {interface} over {transport}: an all-reduce "
        f"starts in {network.alone.seconds[0] * 1e3:.2f} ms and moves "
        f"{network.link.bytes[-1] / network.link.seconds[-1] / 1e6:.0f} MB/s"
    )


def of_plan(step: int, schedule: Schedule, sizes: dict[str, int]) -> Iterator[str]:
    yield (
        f"from step {step}, {schedule.strategy} schedule: "
        f"{len(sizes)} gradients ({sum(sizes.values()) / 1e6:.1f} MB) in "
        f"{len(schedule.transfers)} group(s) on {schedule.lanes} lane(s)"
    )
    yield (
        f"predicted step {(schedule.step_seconds or 0) * 1e3:.1f} ms, lower bound "
        f"{(schedule.lower_bound_seconds or 0) * 1e3:.1f} ms"
    )


def of_race(
    step: int, winner: Schedule, candidates: Sequence[Schedule], seconds: Sequence[float]
) -> Iterator[str]:
    results = zip(candidates, seconds, strict=True)
    yield "timed " + ", ".join(f"{_outline(plan)} {time * 1e3:.1f} ms" for plan, time in results)
    yield f"tuning is finished: from step {step}, {_outline(winner)}"


def _outline(schedule: Schedule) -> str:
    return f"{schedule.strategy} ({len(schedule.transfers)} groups, {schedule.lanes} lanes)"
