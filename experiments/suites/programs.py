"""One rank tunes a program at each size, and times it in turn with its plain peers."""

from __future__ import annotations

import os
import time
from typing import Any

import torch

import ascwfbp
from experiments.harness.rank.timing import answer, join, slowest, timed
from experiments.harness.rounds import interleave, rotated
from experiments.workloads.programs import OURS, WORKLOADS, Contest, Step

TRIAL_SECONDS = 0.15


def trial(step: Step, calls: int) -> float:
    return slowest(timed(step, calls, meet=lambda: slowest(0)))


def measure(contest: Contest, rounds: int, comparable: bool) -> dict[str, Any]:
    steps = contest.steps
    results = {name: step() for name, step in steps.items()}
    for result in results.values() if comparable else ():
        torch.testing.assert_close(result, results[OURS], rtol=1e-3, atol=1e-4)
    calls = max(round(TRIAL_SECONDS / min(trial(step, 1) for step in steps.values())), 1)
    seconds = interleave(steps, lambda name: trial(steps[name], calls), rounds, rotated)
    return {"schedule": contest.run.schedule, "raced": contest.run.timings, "seconds": seconds}


def main(workload: str, rounds: int, dropout: float, sizes: list[int]) -> list[dict[str, Any]]:
    rank, size = ascwfbp.rank(), ascwfbp.size()
    if size <= len(cores := sorted(os.sched_getaffinity(0))):  # Or two ranks may meet on one core.
        os.sched_setaffinity(0, cores[rank::size])
    join((rank, size))
    rows = []
    for length in sizes:
        torch.manual_seed(0)
        began = time.perf_counter()
        contest = WORKLOADS[workload](length, dropout)
        row = {"size": length, "tuning_seconds": time.perf_counter() - began}
        comparable = workload in ("adam", "lamb") or not dropout
        rows.append(row | measure(contest, rounds, comparable))
    return rows


if __name__ == "__main__":
    answer(main)
