"""The groups of torch.distributed that DTensors, checkpoints and pipelines need."""

from __future__ import annotations

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ascwfbp.compat import devices
from ascwfbp.lanes import Lanes, cleanup
from ascwfbp.parallel import torch_private
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.parallel.optimizers import help_optimizers


def start_distributed(lanes: Lanes, device: torch.device) -> None:
    """Make torch's default group from our ranks, under any launcher, unless the script has."""
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (lanes.rank, lanes.size):
            raise RuntimeError(
                f"This is rank {lanes.rank} of {lanes.size}, but in torch.distributed rank "
                f"{dist.get_rank()} of {dist.get_world_size()}. Leave init_process_group() out."
            )
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", lanes.interface)  # Else it goes by the host's name.
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if _is_on_nccl(lanes, device) else "gloo",
        store=lanes.store_for("torch.distributed"),
        rank=lanes.rank,
        world_size=lanes.size,
        timeout=timedelta(seconds=lanes.timeout),
    )
    cleanup.run_last(_stop_distributed)


def stage_meshes(mesh: Mesh) -> list[DeviceMesh]:
    """A collective. Each stage has a mesh, on which the other stages' ranks hold nothing."""
    meshes = _meshes(dist.group.WORLD, mesh.device.type, mesh.ranks.shape)
    for group in meshes[mesh.stage].get_all_groups():
        if group is not dist.group.WORLD:
            torch_private.set_timeout(group, mesh.lanes.timeout)
    help_optimizers(meshes)
    return meshes


def pipeline_group(mesh: Mesh) -> Any:
    """A collective. The ranks that have this one's place in each stage."""
    if devices.is_gpu(mesh.device) and not _is_on_nccl(mesh.lanes, mesh.device):
        raise ValueError(
            "A pipeline on GPUs needs NCCL, since Gloo cannot send CUDA tensors from stage to "
            "stage. Give each rank a GPU of its own, or leave pipeline= out."
        )
    return _pipelines(dist.group.WORLD, mesh.stages, mesh.lanes.timeout)


def _is_on_nccl(lanes: Lanes, device: torch.device) -> bool:
    """A collective. NCCL refuses ranks that share a GPU, so torch's groups follow the lanes."""
    if devices.is_gpu(device):
        lanes.open([device], 1, None, two_way=True, exchanges=True)
    return lanes.transports.get(device.type) == "nccl"


@functools.cache
def _meshes(world: Any, device_type: str, shape: tuple[int, ...]) -> list[DeviceMesh]:
    ranks = torch.arange(world.size(), device="cpu").view(shape)
    return [DeviceMesh(device_type, stage.tolist()) for stage in ranks]


@functools.cache
def _pipelines(world: Any, stages: int, seconds: float) -> Any:
    ranks = torch.arange(world.size(), device="cpu").view(stages, -1).T.tolist()
    return dist.new_subgroups_by_enumeration(ranks, timeout=timedelta(seconds=seconds))[0]


def _stop_distributed() -> None:
    _meshes.cache_clear()
    _pipelines.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
