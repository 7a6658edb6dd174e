"""A rank's side of the trials. Jobs stay alive between them, so each warms up only once."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch._dynamo  # Every optimizer imports it, which must not count as some peer's set-up.
import torch.distributed as dist

import ascwfbp.frontends.optimizer.optimizer
from ascwfbp.compat.grad_attribute import lifted
from experiments.harness.rank.horovod_session import HorovodSessions, horovod_running
from experiments.harness.rank.jobs import Job, build_job, clock
from experiments.harness.rank.peers import distribute
from experiments.harness.trials import PEERS, Outcome, Settings, Trial

WARMUP_STEPS = 2  # DDP settles its buckets in its second step.
MOST_TUNING_STEPS = 60
Barrier = Callable[[], object]


class Trainer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._horovod = HorovodSessions()
        self._jobs: dict[Trial, Job] = {}

    def run(self, trial: Trial) -> Outcome:
        peer = PEERS[trial.peer]
        if peer.library != "horovod" and not peer.horovod:
            return self._continue(trial)
        variables = self._horovod.prepare(trial, self._settings.scale_of(trial.model))
        if trial.cycle_ms:
            # Once a process has had a cycle time and a fusion threshold, hvd.init() crashes it.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__name__, "horovod.torch"])
            with ProcessPoolExecutor(1, context) as child:
                return child.submit(_run_once, trial, self._settings, variables).result()
        with horovod_running(variables):
            outcome = self._continue(trial)
            if peer.horovod:  # This job cannot outlive the hvd.init() that it started under.
                self._end(_job_key(trial))
        return outcome

    def keep(self, trials: list[Trial]) -> None:
        """End the jobs of all other trials."""
        for key in [key for key in self._jobs if key not in map(_job_key, trials)]:
            self._end(key)
        gc.collect()

    def _end(self, key: Trial) -> None:
        job = self._jobs.pop(key)
        with job.threads.awake():
            if job.loop is not None:
                job.loop(ends=True)
            if isinstance(job.optimizer, ascwfbp.Optimizer):
                job.optimizer.close()

    def _continue(self, trial: Trial) -> Outcome:
        if job := self._jobs.get(_job_key(trial)):
            if PEERS[trial.peer].library == "horovod":
                job.step()  # Fills the new session's cache.
            with job.threads.awake():
                return _time(job, trial, dist.barrier)
        job = self._jobs[_job_key(trial)] = build_job(trial.model, dist.get_rank(), self._settings)
        with job.threads.awake():
            return _begin(job, trial, self._settings, dist.barrier)


def _run_once(trial: Trial, settings: Settings, variables: dict[str, str]) -> Outcome:
    """A Horovod trial in a process of its own."""
    torch.set_num_threads(1)
    gc.freeze()
    with horovod_running(variables) as hvd:
        if settings.device == "cuda":
            torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
        return _begin(build_job(trial.model, hvd.rank(), settings), trial, settings, hvd.barrier)


def _begin(job: Job, trial: Trial, settings: Settings, barrier: Barrier) -> Outcome:
    barrier()
    began = clock()
    distribute(job, trial, settings)
    tune(job, trial.peer)
    for _ in range(WARMUP_STEPS):
        job.step()
    _finish(job, trial)
    seconds, steps = clock() - began, job.steps
    gc.collect()  # Or a full collection, owed for building the model, could land in the timing.
    return replace(_time(job, trial, barrier), setup_seconds=seconds, setup_steps=steps)


def tune(job: Job, peer: str) -> None:
    while _is_tuning(job):
        if job.steps == MOST_TUNING_STEPS:
            raise RuntimeError(f"{peer} has not settled after {job.steps} steps")
        job.step()
        if job.favourite is None and job.planner.schedule.step_seconds:
            job.favourite = job.planner.schedule


def _job_key(trial: Trial) -> Trial:
    return replace(trial, steps=0)


def _is_tuning(job: Job) -> bool:
    return getattr(job.planner, "tuning", False)


def _finish(job: Job, trial: Trial) -> None:
    if PEERS[trial.peer].overlap:
        job.optimizer.flush()


def _time(job: Job, trial: Trial, barrier: Barrier) -> Outcome:
    """An overlapped step leaves work to the next, so the first timed one must inherit as much."""
    tuning = False
    barrier()
    with contextlib.nullcontext() if PEERS[trial.peer].library == "ascwfbp" else lifted():
        if PEERS[trial.peer].overlap or PEERS[trial.peer].has_framework:
            job.step()
        began, cpu_began = clock(), time.process_time()
        for _ in range(trial.steps):
            job.step()
            tuning |= _is_tuning(job)
    seconds, cpu_seconds = clock() - began, time.process_time() - cpu_began
    _finish(job, trial)
    barrier()  # What follows must not take a core from a rank that is still being timed.
    weights = [_local(weight.detach()).sum().item() for weight in job.model.parameters()]
    states = getattr(job.optimizer, "optim", job.optimizer).state.values()  # ZeRO wraps another.
    tensors = [value for state in states for value in state.values() if torch.is_tensor(value)]
    outcome = Outcome(
        step_seconds=seconds / trial.steps,
        cpu_seconds=cpu_seconds / trial.steps,
        weight_sum=sum(weights),
        state_bytes=sum(_local(tensor).nbytes for tensor in tensors),
        tuning=tuning,
        losses=[loss.item() for loss in job.losses],
    )
    if (schedule := getattr(job.planner, "schedule", None)) is None:
        return outcome
    return replace(
        outcome,
        predicted_seconds=job.favourite and job.favourite.step_seconds,
        favourite_won=job.favourite and job.favourite.transfers == schedule.transfers,
        transfers=len(schedule.transfers),
        lanes=schedule.lanes,
        strategy=schedule.strategy,
        formats=", ".join(f"{count} {wire}" for wire, count in schedule.formats.items()) or None,
    )


def _local(tensor: Any) -> torch.Tensor:
    """This rank's part of one of FSDP2's tensors."""
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local
