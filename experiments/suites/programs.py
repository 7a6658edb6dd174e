"""Runs on each rank: `rank.py OUTPUT WORKLOAD ROUNDS DROPOUT SIZE...`. Rank 0 writes the times."""

from __future__ import annotations

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ascwfbp
from experiments.workloads.programs import OURS, WORKLOADS, Contest, Step

TRIAL_SECONDS = 0.15


def slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def trial(step: Step, calls: int) -> float:
    slowest(0)
    began = time.perf_counter()
    for _ in range(calls):
        step()
    return slowest(time.perf_counter() - began) / calls


def measure(contest: Contest, rounds: int, comparable: bool) -> dict[str, Any]:
    results = {name: step() for name, step in contest.steps.items()}
    for result in results.values() if comparable else ():
        torch.testing.assert_close(result, results[OURS], rtol=1e-3, atol=1e-4)
    calls = max(round(TRIAL_SECONDS / min(trial(step, 1) for step in contest.steps.values())), 1)
    names = list(contest.steps)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            seconds[name].append(trial(contest.steps[name], calls))
        names = names[1:] + names[:1]
    return {"schedule": contest.run.schedule, "raced": contest.run.timings, "seconds": seconds}


def main() -> None:
    output, workload, rounds, dropout, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    rank, size, patience = ascwfbp.rank(), ascwfbp.size(), timedelta(minutes=10)
    if size <= len(cores := sorted(os.sched_getaffinity(0))):  # Or two ranks may meet on one core.
        os.sched_setaffinity(0, cores[rank::size])
    dist.init_process_group("gloo", rank=rank, world_size=size, timeout=patience)
    rows = []
    for length in map(int, sizes):
        torch.manual_seed(0)
        began = time.perf_counter()
        contest = WORKLOADS[workload](length, float(dropout))
        row = {"size": length, "tuning_seconds": time.perf_counter() - began}
        comparable = workload in ("adam", "lamb") or not float(dropout)
        rows.append(row | measure(contest, int(rounds), comparable))
    if rank == 0:
        Path(output).write_text(json.dumps(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
