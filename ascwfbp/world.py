"""Which ranks there are: from Horovod, else torch.distributed, else MPI, else this one alone."""

from __future__ import annotations

import functools
import importlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp import horovod_support, torch_private
from ascwfbp.deadlines import poll, within
from ascwfbp.errors import CommunicationError

MESSAGE_BYTES = 128
RENDEZVOUS_SECONDS = 600
MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)


@dataclass(frozen=True)
class World:
    """The ranks that train together, and the one message that it takes to connect them.

    `share(message, seconds)` returns rank 0's message on every rank, or raises TimeoutError. Ranks
    that are `members` of open lanes, their `parent`, need no message.
    """

    rank: int
    size: int
    share: Callable[[bytes, float], bytes] = lambda message, seconds: message
    is_current: Callable[[], bool] = lambda: True
    error: type[CommunicationError] = CommunicationError
    parent: Any = None
    members: tuple[int, ...] = ()


def rank() -> int:
    """This process's number in the job, from 0."""
    return find_world().rank


def size() -> int:
    """The number of processes in the job."""
    return find_world().size


def local_rank() -> int:
    """This process's number on its host, from 0: the usual choice of GPU."""
    world, hvd = find_world(), horovod_support.loaded()
    if hvd and hvd.is_initialized() and hvd.size() == world.size:
        return int(hvd.local_rank())
    for name in LOCAL_RANKS:
        if name in os.environ:
            return int(os.environ[name])
    if world.size == 1:
        return 0
    raise RuntimeError(f"The launcher set none of {', '.join(LOCAL_RANKS)}. Set LOCAL_RANK.")


def find_world(process_set: Any = None) -> World:
    """Join the job that the launcher started. Never returns a lone rank if there are more."""
    hvd = horovod_support.loaded()
    if _launched("HOROVOD_SIZE") or (hvd and _launched(*MPI_SIZES) and not _has_ranks()):
        hvd = _start_horovod()
    if hvd and hvd.is_initialized():
        if hvd.size() > 1 or horovod_support.is_elastic():
            return _horovod_world(hvd, process_set or hvd.global_process_set)
        if _launched("WORLD_SIZE") and not dist.is_initialized():
            raise RuntimeError(
                f"The launcher started {os.environ['WORLD_SIZE']} ranks, but hvd.size() is 1, so "
                "each would train alone. Launch with horovodrun, or remove hvd.init()."
            )
    if dist.is_initialized():
        return _store_world(torch_private.default_store(), dist.get_rank(), dist.get_world_size())
    if _launched("WORLD_SIZE"):
        return _store_world(*_rendezvous())
    if _launched(*MPI_SIZES) or _mpi_size() > 1:
        return _mpi_world()
    return World(rank=0, size=1)


def _launched(*names: str) -> bool:
    return any(os.environ.get(name, "1") not in ("", "0", "1") for name in names)


def _has_ranks() -> bool:
    return dist.is_initialized() or _mpi_size() > 1


def _mpi_size() -> int:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.size if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else 0


def _start_horovod() -> Any:
    importlib.import_module("horovod.torch")
    hvd = horovod_support.loaded()
    if hvd is None:
        raise RuntimeError("Horovod's torch extension is missing. Run `ascwfbp install-horovod`.")
    if not hvd.is_initialized():
        hvd.init()
    return hvd


def _horovod_world(hvd: Any, process_set: Any) -> World:
    if process_set.process_set_id is None:
        raise ValueError("process_set is not registered. Pass it to hvd.init or add_process_set.")
    if not process_set.included():
        return World(rank=0, size=1)
    generation = horovod_support.generation()

    def share(message: bytes, seconds: float) -> bytes:
        data = torch.tensor(list(message.ljust(MESSAGE_BYTES)), dtype=torch.uint8, device="cpu")
        handle = hvd.broadcast_async_(data, process_set.ranks[0], "ascwfbp.address", process_set)
        if not poll(lambda: hvd.poll(handle), seconds):
            raise TimeoutError
        return bytes(hvd.synchronize(handle).tolist()).rstrip()

    return World(
        rank=process_set.rank(),
        size=process_set.size(),
        share=share,
        is_current=lambda: horovod_support.generation() is generation,
        error=horovod_support.recoverable_error(),
    )


@functools.cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """Reach torchrun's store. No default group is made, so the script may still make its own."""
    found: tuple[dist.Store, int, int] = next(
        dist.rendezvous("env://", timeout=timedelta(seconds=RENDEZVOUS_SECONDS))
    )
    return found


def _store_world(store: dist.Store, rank: int, size: int) -> World:
    def share(message: bytes, seconds: float) -> bytes:
        # Counted in the store, not in this process, which may have replaced one that died.
        prefix = f"ascwfbp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        number = within(seconds, lambda: store.add(f"{prefix}/count/{rank}", 1))
        key = f"{prefix}/{number}"
        if rank == 0:
            store.set(key, message.decode())
        if not within(seconds + 1, lambda: poll(lambda: store.check([key]), seconds)):
            raise TimeoutError
        return bytes(store.get(key))

    return World(rank, size, share)


def _mpi_world() -> World:
    started = ", ".join(f"{name}={os.environ[name]}" for name in MPI_SIZES if name in os.environ)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"The launcher started several ranks ({started}), but mpi4py cannot be loaded: {error}."
            " Install mpi4py, or call hvd.init() or torch.distributed.init_process_group() first."
        ) from error
    if _mpi_size() < 2:
        raise RuntimeError(
            f"The launcher started several ranks ({started}), but MPI sees no other on "
            f"{socket.gethostname()}. Use the mpirun of the MPI that mpi4py loads, or call "
            "torch.distributed.init_process_group() first."
        )

    def share(message: bytes, seconds: float) -> bytes:
        data = bytearray(message.ljust(MESSAGE_BYTES))
        if not poll(MPI.COMM_WORLD.Ibcast(data).Test, seconds):
            raise TimeoutError
        return bytes(data).rstrip()

    return World(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, share)
