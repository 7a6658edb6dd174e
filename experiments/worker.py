"""One rank of the benchmark: runs the trials that the driver sends, and sleeps between them."""

from __future__ import annotations

import gc
import json
import os
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from experiments.jobs import build_job
from experiments.peers import distribute
from experiments.trials import PEERS, Outcome, Trial

IDLE_SECONDS = 3600


def run_trial(trial: Trial, rank: int, store: Path) -> Outcome:
    with distribute(build_job(trial.model, rank), trial, rank, store) as job:
        gc.collect()  # Or a full collection, owed for building the model, could land in the timing.
        for _ in range(PEERS[trial.peer].warmup_steps):
            job.step()
        start = time.perf_counter()
        for _ in range(trial.steps):
            job.step()
        step_seconds = (time.perf_counter() - start) / trial.steps
        weight_sum = sum(weight.detach().double().sum().item() for weight in job.model.parameters())
        schedule = getattr(job.optimizer, "schedule", None)
    if schedule is None:
        return Outcome(step_seconds, weight_sum)
    shape = len(schedule.transfers), schedule.lanes
    return Outcome(step_seconds, weight_sum, schedule.step_seconds, *shape)


def _find_rank() -> int:
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        return int(os.environ["HOROVOD_RANK"])
    # MPI starts only once in a process. Started here, it outlives each hvd.shutdown().
    from mpi4py import MPI

    return int(MPI.COMM_WORLD.Get_rank())


def main(address: Path) -> None:
    torch.set_num_threads(1)
    rank = _find_rank()
    with socket.socket(socket.AF_UNIX) as driver:
        driver.settimeout(IDLE_SECONDS)
        driver.connect(str(address))
        for index, line in enumerate(driver.makefile()):
            outcome = run_trial(Trial(**json.loads(line)), rank, address.with_name(f"store{index}"))
            gc.collect()  # Process groups and their threads go with their last reference.
            gc.freeze()  # What is left is imported modules, which take long to scan.
            driver.sendall(json.dumps(asdict(outcome)).encode() + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
