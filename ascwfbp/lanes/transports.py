"""Picks the library that carries a device's gradients. All ranks reach the same answer."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable

import torch
import torch.distributed as dist

from ascwfbp.errors import name_ranks
from ascwfbp.lanes.gloo import GlooLane
from ascwfbp.lanes.lane import Lane
from ascwfbp.lanes.nccl import NcclLane

TRANSPORTS = ("gloo", "mpi", "nccl")
Gather = Callable[[bytes, str], list[bytes]]


def choose_transport(
    wanted: str | None, devices: list[torch.device], address: str, rank: int, gather: Gather
) -> tuple[str, Callable[[dist.Store], Lane]]:
    """The transport's name, and a function that connects one lane through a fresh store."""
    if wanted == "mpi":
        world_ranks = _mpi_ranks(gather)
        from ascwfbp.lanes.mpi import MpiLane

        return "mpi", lambda store: MpiLane(world_ranks)
    gpus = gather(_gpu_name(devices).encode(), "Choosing a transport")
    if wanted != "gloo" and all(gpus) and len(set(gpus)) == len(gpus):
        return "nccl", lambda store: NcclLane(store, rank, len(gpus), devices[0])
    if wanted == "nccl" and devices[0].type == "cuda":
        raise ValueError(
            "transport='nccl' needs a torch built with NCCL, and one GPU for each rank that no "
            "other rank uses. Select it with local_rank(), or use transport='gloo'."
        )
    return "gloo", lambda store: GlooLane(store, rank, len(gpus), address)


def _gpu_name(devices: list[torch.device]) -> str:
    """Identifies the one GPU that NCCL would use. Empty if NCCL cannot be used."""
    if len(devices) != 1 or devices[0].type != "cuda" or not dist.is_nccl_available():
        return ""
    fallback = (socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), devices[0].index)
    return str(getattr(torch.cuda.get_device_properties(devices[0]), "uuid", fallback))


def _mpi_ranks(gather: Gather) -> list[int]:
    mine: int | str
    if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        mine = "horovodrun started the job with Gloo"
    else:
        try:
            from ascwfbp.lanes.mpi import world_rank

            mine = world_rank()
        except (ImportError, RuntimeError) as error:
            mine = f"mpi4py cannot be loaded ({error})"
    if mine == -1:
        mine = "MPI is finalised, or was started without MPI_THREAD_MULTIPLE"
    answers = [json.loads(part) for part in gather(json.dumps(mine).encode(), "Starting MPI")]
    fix = "Install mpi4py and launch with mpirun or `horovodrun --mpi`, or use transport='gloo'."
    if unable := [rank for rank, answer in enumerate(answers) if isinstance(answer, str)]:
        raise ValueError(
            f"transport='mpi' fails on {name_ranks(unable)}: {answers[unable[0]]}. {fix}"
        )
    if len(set(answers)) < len(answers):
        raise ValueError(f"transport='mpi' fails: the ranks are not in one MPI job. {fix}")
    return answers
