"""Each peer, set up as its users would and taken down again, so that none runs beside another."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from experiments.jobs import Job
from experiments.trials import Trial
from experiments.workloads import WORKLOADS

HOROVOD_FUSION_BYTES = 128 * 2**20
DDP_FIRST_BUCKET_MIB, DDP_BUCKET_MIB = 1, 25
_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
_OUR_OPTIONS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-polling": {},
    "ours-buckets": {"schedule": "buckets:2.5MiB", "lanes": 2},
    "ours-wfbp": {"schedule": "wfbp"},
}


def distribute(job: Job, trial: Trial, rank: int, store: Path) -> AbstractContextManager[Job]:
    """`job` under the trial's peer. `store` is a path that all ranks share, and that is new."""
    if trial.peer == "alone":
        return nullcontext(job)
    if trial.peer in _OUR_OPTIONS:
        os.environ["ASCWFBP_HOROVOD_REST"] = "0" if trial.peer == "ours-polling" else "1"
        return _ours(job, _OUR_OPTIONS[trial.peer])
    if trial.peer in ("ddp", "best-ddp"):
        return _ddp(job, trial, rank, store)
    return _stock_horovod(job, WORKLOADS[trial.model].scale)


@contextmanager
def _ours(job: Job, options: dict[str, Any]) -> Iterator[Job]:
    hvd.init()
    optimizer = ascwfbp.Optimizer(
        job.optimizer, named_parameters=job.model.named_parameters(), **options
    )
    yield replace(job, optimizer=optimizer)
    optimizer.close()
    hvd.shutdown()


@contextmanager
def _stock_horovod(job: Job, scale: float) -> Iterator[Job]:
    os.environ["HOROVOD_FUSION_THRESHOLD"] = str(round(HOROVOD_FUSION_BYTES * scale))
    hvd.init()
    optimizer = hvd.DistributedOptimizer(
        job.optimizer, named_parameters=job.model.named_parameters()
    )
    yield replace(job, optimizer=optimizer)
    hvd.shutdown()
    del os.environ["HOROVOD_FUSION_THRESHOLD"]


@contextmanager
def _ddp(job: Job, trial: Trial, rank: int, store: Path) -> Iterator[Job]:
    dist.init_process_group(
        "gloo",
        init_method=store.as_uri(),
        rank=rank,
        world_size=WORKLOADS[trial.model].hosts,
        timeout=timedelta(seconds=120),
    )
    yield replace(job, model=DistributedDataParallel(job.model, **_ddp_options(trial)))
    dist.destroy_process_group()


def _ddp_options(trial: Trial) -> dict[str, Any]:
    options: dict[str, Any] = {}
    scale = WORKLOADS[trial.model].scale
    if trial.peer == "best-ddp":
        options.update(bucket_cap_mb=trial.bucket_mib, gradient_as_bucket_view=True)
        if "batched_grad_copy" in _DDP_ARGUMENTS:
            options["batched_grad_copy"] = trial.batched_copy
    elif scale != 1 and "bucket_cap_mb_list" in _DDP_ARGUMENTS:
        options["bucket_cap_mb_list"] = [DDP_FIRST_BUCKET_MIB * scale, DDP_BUCKET_MIB * scale]
    elif scale != 1:
        options["bucket_cap_mb"] = DDP_BUCKET_MIB * scale
    return options
