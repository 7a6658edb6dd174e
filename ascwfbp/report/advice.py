"""What would help, and by how much in the simulator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ascwfbp.base.text import count_text
from ascwfbp.profiler.observation import Observation
from ascwfbp.report.diagnosis import SLOW_FACTOR, Diagnosis
from ascwfbp.report.what_if import Job
from ascwfbp.report.words import rank_name

LEAST_GAIN = 1.05


@dataclass(frozen=True)
class Advice:
    """`gain` is the simulated factor on samples per second."""

    name: str
    gain: float
    text: str


def advise(observation: Observation, job: Job, diagnosis: Diagnosis) -> tuple[Advice, ...]:
    """The changes that are worth making, best first."""
    if not job.best_seconds:
        return ()
    helpful = (a for a in _ideas(observation, job, diagnosis) if a.gain >= LEAST_GAIN)
    return tuple(sorted(helpful, key=lambda advice: -advice.gain))


def _ideas(observation: Observation, job: Job, diagnosis: Diagnosis) -> Iterator[Advice]:
    def gain(changed: Job) -> float:
        return job.best_seconds / changed.best_seconds

    if diagnosis.slowness >= SLOW_FACTOR:
        others = f" and {count_text(diagnosis.slow_ranks - 1, 'other')}" * (
            diagnosis.slow_ranks > 1
        )
        yield Advice(
            "rank",
            gain(job.with_compute(1 / diagnosis.slowness, 1 / diagnosis.slowness)),
            f"Fix {rank_name(observation, diagnosis.slowest_rank)}{others}: check the data "
            "loading, the batch sizes, the device and what else runs there.",
        )
    yield Advice(
        "bandwidth",
        gain(job.with_bandwidth(10)),
        "Use a faster link, with 10 times the bandwidth. If the hosts have one, set interface=.",
    )
    yield Advice(
        "latency",
        gain(job.with_half_the_latency()),
        "Use a link with half the latency, as between closer hosts, or fewer ranks.",
    )
    yield Advice(
        "batch",
        2 * gain(job.with_compute(2, 1)),
        "Double each rank's batch, if memory and convergence allow.",
    )
    if observation.wire in ("exact", "bf16") and job.workload.codecs:  # Not with compression=.
        yield Advice(
            "wire",
            gain(job.in_format("int8")),
            'Pass wire="auto", which rounds gradients to as few as 8 bits on the link. Rounding '
            f"these once changes them by {job.workload.codec('int8').error:.2%} (measured).",
        )
    if not (observation.overlap or observation.reader):
        now = job.timeline.step_seconds if observation.shard else job.best_seconds
        yield Advice(
            "overlap",
            now / (job.overlapped_seconds() or now),
            "Pass overlap=model, so that gradients also travel during the next forward.",
        )
    if observation.settled and not observation.trials and not observation.shard:
        yield Advice(
            "schedule",
            job.timeline.step_seconds / job.best_seconds,
            "Leave out schedule=, and the job finds its own.",
        )
