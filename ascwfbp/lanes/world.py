"""Which ranks there are: from Horovod, else torch.distributed, else MPI, else this one alone."""

from __future__ import annotations

import array
import contextlib
import functools
import importlib
import importlib.util
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp.base.deadlines import poll
from ascwfbp.base.errors import CommunicationError
from ascwfbp.compat import horovod_support, launchers, torch_private
from ascwfbp.compat.launchers import MPICH_FIX, Launch
from ascwfbp.lanes import rendezvous


@dataclass(frozen=True)
class World:
    """The ranks that train together, and how they talk until their lanes are open.

    `gather(line, seconds)` returns every rank's line of text on every rank. It raises TimeoutError
    if some do not come, and ConnectionError if they cannot. Ranks that are `members` of open lanes,
    their `parent`, need no messages.
    """

    rank: int
    size: int
    gather: Callable[[str, float], list[str]] = lambda line, seconds: [line]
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
    world = find_world()
    if (hvd := _running_horovod()) and world.size > 1:
        return int(hvd.local_rank())
    for found in (launchers.local_rank_of(world.rank, world.size), torch_private.spawn_index()):
        if found is not None:
            return found
    if world.size == 1:
        return 0
    raise RuntimeError(
        f"Rank {world.rank} of {world.size} was given no number on its host. Set LOCAL_RANK in "
        "each rank. If RANK and WORLD_SIZE are set, they must be this rank's too."
    )


def find_world(process_set: Any = None) -> World:
    """Join the job that the launcher started. Never returns a lone rank if there are more."""
    launch = launchers.find_launch()
    if launch and _needs_horovod(launch):
        _start_horovod()
    hvd = _running_horovod()
    if hvd and (hvd.size() > 1 or horovod_support.is_elastic()):
        _require_agreement(hvd.rank(), hvd.size())
        return _horovod_world(hvd, process_set or hvd.global_process_set)
    if dist.is_initialized():
        world = _store_world(dist.get_rank(), dist.get_world_size(), torch_private.default_store())
    elif hvd and launch and launch.several:
        raise RuntimeError(
            f"The launcher started several ranks ({launch}), but hvd.size() is 1, so each would "
            f"train alone, or on the same data. {_horovod_fix(hvd)}"
        )
    elif launch and launch.size == 1:  # Asked for, so it holds even if MPI has started.
        world = World(0, 1, is_current=lambda: not _disagreement(0, 1))
    elif launch and not launch.over_mpi:
        world = _store_world(*_numbers(launch))
    elif _mpi_size() > 1 or (launch and _start_mpi(launch)):
        world = _mpi_world()
    else:
        world = World(0, 1, is_current=lambda: _mpi_size() < 2 and not _disagreement(0, 1))
    _require_agreement(world.rank, world.size)
    return world


def group_world(group: dist.ProcessGroup) -> World:
    """The ranks of one of torch's groups, whatever launcher started them."""
    ranks, store = dist.get_process_group_ranks(group), torch_private.default_store()
    name = "" if ranks == list(range(dist.get_world_size())) else str(ranks)
    rank, size = group.rank(), group.size()
    return World(rank, size, functools.partial(rendezvous.gather, store, rank, size, group=name))


def _running_horovod() -> Any:
    hvd = horovod_support.loaded()
    return hvd if hvd and hvd.is_initialized() else None


def _disagreement(rank: int, size: int) -> str:
    """A script takes its share of the data from Horovod or torch, and may start either late."""
    if horovod_support.is_elastic():
        return ""
    if (hvd := _running_horovod()) and (hvd.rank(), hvd.size()) != (rank, size):
        return f"in Horovod rank {hvd.rank()} of {hvd.size()}. {_horovod_fix(hvd)}"
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (rank, size):
        return (
            f"in torch.distributed rank {dist.get_rank()} of {dist.get_world_size()}. Give "
            f"init_process_group rank={rank} and world_size={size}, or leave it out."
        )
    return ""


def _require_agreement(rank: int, size: int) -> None:
    if other := _disagreement(rank, size):
        raise RuntimeError(
            f"Ranks would get the wrong data: this is rank {rank} of {size}, but {other}"
        )


def _horovod_fix(hvd: Any) -> str:
    cause = "" if hvd.mpi_built() else "This Horovod was built without MPI. "
    return f"{cause}Launch with horovodrun, or remove hvd.init() and use ascwfbp.rank() and size()."


def _needs_horovod(launch: Launch) -> bool:
    if launch.launcher is launchers.HOROVOD:
        return launch.size is not None
    if not launch.over_mpi or dist.is_initialized() or _mpi_size() > 1:
        return False
    # horovodrun starts mpirun where it can, and its user may well have no mpi4py.
    if not importlib.util.find_spec("mpi4py") and importlib.util.find_spec("horovod"):
        with contextlib.suppress(ImportError):
            importlib.import_module("horovod.torch")
    hvd = horovod_support.loaded()
    on_gloo = os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo"
    return bool(hvd and hvd.mpi_built()) and not on_gloo


def _start_horovod() -> None:
    importlib.import_module("horovod.torch")
    hvd = horovod_support.loaded()
    if hvd is None:
        raise RuntimeError("Horovod's torch extension is missing. Run `ascwfbp install-horovod`.")
    if not hvd.is_initialized():
        hvd.init()


def _horovod_world(hvd: Any, process_set: Any) -> World:
    if process_set.process_set_id is None:
        raise ValueError("process_set is not registered. Pass it to hvd.init or add_process_set.")
    if not process_set.included():
        return World(rank=0, size=1)
    generation, place = horovod_support.generation(), (hvd.rank(), hvd.size())

    def gather(line: str, seconds: float) -> list[str]:
        data = torch.tensor(list(f"{line}\n".encode()), dtype=torch.uint8, device="cpu")
        handle = hvd.allgather_async(data, "ascwfbp.meeting", process_set)
        _await(lambda: hvd.poll(handle), seconds)
        return bytes(hvd.synchronize(handle).tolist()).decode().splitlines()

    return World(
        rank=process_set.rank(),
        size=process_set.size(),
        gather=gather,
        is_current=lambda: horovod_support.generation() is generation and not _disagreement(*place),
        error=horovod_support.recoverable_error(),
    )


def _numbers(launch: Launch) -> tuple[int, int]:
    if launch.rank is None or launch.size is None or launch.rank >= launch.size:
        rank, size = launch.launcher.rank, launch.launcher.size
        raise RuntimeError(
            f"The launcher's variables ({launch}) name no rank of a job. Set {size}, and {rank} "
            f"from 0 to {size} - 1. To train alone, unset them."
        )
    return launch.rank, launch.size


def _store_world(rank: int, size: int, store: dist.Store | None = None) -> World:
    def gather(line: str, seconds: float) -> list[str]:
        reached = store or rendezvous.reach_store(rank, seconds)
        return rendezvous.gather(reached, rank, size, line, seconds)

    return World(rank, size, gather, lambda: not _disagreement(rank, size))


def _mpi_size() -> int:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.size if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else 0


def _start_mpi(launch: Launch) -> bool:
    """Whether MPI sees other ranks. If a rank 0 wrongly finds none, those others raise."""
    try:
        from mpi4py import MPI
    except ModuleNotFoundError:
        problem = "mpi4py is not installed. Run `pip install mpi4py`."
    except (ImportError, RuntimeError) as error:
        problem = f"mpi4py cannot be loaded ({error}). {MPICH_FIX}"
    else:
        if _mpi_size() > 1:
            return True
        problem = "MPI is not running. Call MPI.Init_thread() first, and MPI.Finalize() last."
        if _mpi_size() == 1:
            problem = (
                f"{MPI.get_vendor()[0]}, which mpi4py loads, sees no other on "
                f"{socket.gethostname()}. Use its own launcher, or load the launcher's MPI. "
                + MPICH_FIX
            )
    if not launch.several:
        return False
    alone = "" if launch.launcher.nested in os.environ else " To train alone, set WORLD_SIZE=1."
    raise RuntimeError(
        f"The launcher started several ranks ({launch}), but {problem} To do without MPI, set "
        f"RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each rank.{alone}"
    )


def _mpi_world() -> World:
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    rank, size = everyone.rank, everyone.size

    def gather(line: str, seconds: float) -> list[str]:
        mine, lengths = f"{line}\n".encode(), array.array("i", [0] * size)
        _await(everyone.Iallgather(array.array("i", [len(mine)]), lengths).Test, seconds)
        data = bytearray(sum(lengths))
        _await(everyone.Iallgatherv(mine, (data, list(lengths))).Test, seconds)
        return data.decode().splitlines()

    return World(rank, size, gather, lambda: not _disagreement(rank, size))


def _await(done: Callable[[], object], seconds: float) -> None:
    if not poll(done, seconds):
        raise TimeoutError(f"Not every rank came within {seconds:g} s")
