"""Each peer, set up as its users would."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import ascwfbp
from experiments.harness.rank.jobs import Job
from experiments.harness.trials import DDP_BUCKET_MIB, DDP_FIRST_BUCKET_MIB, PEERS, Settings, Trial

FSDP_GROUPS = 8
TIMEOUT_SECONDS = 180
_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters


def distribute(job: Job, trial: Trial, settings: Settings) -> None:
    """Give the job its optimizer, under the trial's peer."""
    peer, model = PEERS[trial.peer], job.model
    if peer.has_framework:
        from experiments.harness.rank import frameworks

        is_ours, is_tuned = peer.library == "ascwfbp", trial.bucket_mib is not None
        options = _ddp_options(trial, settings) if is_tuned else {}
        return frameworks.begin(job, peer.door, is_ours, options, settings.device)
    if peer.door:
        job.model = ascwfbp.DistributedDataParallel(model, timeout=TIMEOUT_SECONDS)
    if peer.library in ("ddp", "zero"):
        job.model = DistributedDataParallel(model, **_ddp_options(trial, settings))
        if peer.wire == "fp16":
            job.model.register_comm_hook(job.model.process_group, fp16_compress_hook)
    if peer.library == "fsdp2":
        _shard_fully(model, settings.device)
    if peer.library == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        plain = job.make_optimizer(model.parameters())
        job.optimizer = ZeroRedundancyOptimizer(
            model.parameters(), type(plain), parameters_as_bucket_view=True, **_arguments(plain)
        )
        return
    job.optimizer = job.make_optimizer(model.parameters())
    if peer.library == "horovod":
        import horovod.torch as hvd

        job.optimizer = hvd.DistributedOptimizer(job.optimizer, model.named_parameters())
        job.on_horovod = True
    elif peer.library == "ascwfbp" and not peer.door:
        modes: dict[str, Any] = {"overlap": model} if peer.overlap else {}
        modes |= {"shard": True} if peer.shard else {}
        job.optimizer = ascwfbp.Optimizer(
            job.optimizer,
            model.named_parameters(),
            schedule=settings.strategy(peer),
            lanes=peer.lanes,
            wire=peer.wire,
            timeout=TIMEOUT_SECONDS,
            **modes,
        )


def _arguments(optimizer: Any) -> dict[str, Any]:
    accepted = inspect.signature(type(optimizer)).parameters
    return {name: value for name, value in optimizer.defaults.items() if name in accepted}


def _ddp_options(trial: Trial, settings: Settings) -> dict[str, Any]:
    """Of the options that an older torch lacks, it goes without."""
    scale = settings.scale_of(trial.model)
    options: dict[str, Any] = {"init_sync": False}  # The ranks' weights are equal already.
    if trial.connections > 1:
        options["process_group"] = _group_with(int(trial.connections))
    if trial.bucket_mib is not None:
        options |= {"bucket_cap_mb": trial.bucket_mib, "gradient_as_bucket_view": True}
        options["batched_grad_copy"] = trial.batched_copy
        newer = "forward_sync_buffers" in _DDP_ARGUMENTS
        options["forward_sync_buffers" if newer else "broadcast_buffers"] = False
    elif scale != 1 and "bucket_cap_mb_list" in _DDP_ARGUMENTS:
        options["bucket_cap_mb_list"] = [DDP_FIRST_BUCKET_MIB * scale, DDP_BUCKET_MIB * scale]
    elif scale != 1:
        options["bucket_cap_mb"] = DDP_BUCKET_MIB * scale
    return {name: value for name, value in options.items() if name in _DDP_ARGUMENTS}


@functools.cache
def _group_with(connections: int) -> Any:
    """Gloo connects the ranks once for each time that an interface is named."""
    names = ",".join([os.environ["GLOO_SOCKET_IFNAME"]] * connections)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=names):
        return dist.new_group()


def _shard_fully(model: nn.Module, device: str) -> None:
    """FSDP2 at its fastest: a few large groups, and no second all-gather for backward."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    limit = _elements(model) / FSDP_GROUPS
    group: list[nn.Module] = []
    held = 0
    for block in _blocks(model):
        group.append(block)
        held += _elements(block)
        if held >= limit:
            fully_shard(group, mesh=mesh, reshard_after_forward=False)
            group, held = [], 0
    if group:
        fully_shard(group, mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of a model's lists of layers, which are known to run in that order."""
    listed = isinstance(module, nn.Sequential | nn.ModuleList)
    for child in module.children():
        if not listed or isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _blocks(child)
        elif _elements(child):
            yield child


def _elements(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
