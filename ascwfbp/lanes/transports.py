"""Picks the library that carries a device's gradients. All ranks reach the same answer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ascwfbp.base.errors import name_ranks
from ascwfbp.compat import devices
from ascwfbp.lanes import nccl_settings
from ascwfbp.lanes.gloo import GlooLane
from ascwfbp.lanes.lane import Lane
from ascwfbp.lanes.nccl import NcclLane
from ascwfbp.lanes.watch import Watch

TRANSPORTS = ("gloo", "mpi", "nccl")
Pool = Callable[[Any, str], list[Any]]


class Transport(NamedTuple):
    """`connect(store, exchanges)` makes one lane through a fresh store.

    `among(store, ranks, two_way)` makes one among some ranks. `gpu` is the device of a library
    that works on the GPU's memory and streams.
    """

    name: str
    connect: Callable[[dist.Store, bool], Lane]
    among: Callable[[dist.Store, list[int], bool], Lane]
    concurrent: bool = True  # Whether it is safe to run several lanes at once.
    gpu: torch.device | None = None


def choose_transport(
    wanted: str | None,
    used: list[torch.device],
    address: str,
    rank: int,
    watch: Watch,
    pool: Pool,
) -> Transport:
    if wanted == "mpi":
        world_ranks = _mpi_ranks(pool)
        from ascwfbp.lanes.mpi import MpiLane

        return Transport(
            "mpi",
            lambda store, _: MpiLane(world_ranks),
            lambda store, ranks, _: MpiLane([world_ranks[member] for member in ranks]),
        )
    may_be_nccl = wanted != "gloo" and devices.is_gpu(used[0])
    offers = pool(_offer(used) if may_be_nccl else None, "Choosing a transport")
    size = len(offers)
    if may_be_nccl:
        if not (obstacle := _obstacle([_Offer(*offer) for offer in offers])):
            return Transport(
                "nccl",
                lambda store, exchanges: NcclLane(store, rank, size, used[0], watch, exchanges),
                lambda store, ranks, exchanges: NcclLane(
                    _store_of(ranks, store),
                    ranks.index(rank),
                    len(ranks),
                    used[0],
                    watch,
                    exchanges,
                ),
                all(_Offer(*offer).orders_launches for offer in offers),
                used[0],
            )
        if wanted == "nccl":
            raise ValueError(f"transport='nccl' cannot be used: {obstacle}, or use 'gloo'.")
        if watch.rank == 0:
            warnings.warn(
                f"CUDA gradients travel over Gloo, which is slower than NCCL: {obstacle}, or pass "
                "transport='gloo' to say that this is meant.",
                RuntimeWarning,
                stacklevel=2,
            )

    def among(store: dist.Store, ranks: list[int], two_way: bool) -> Lane:
        def connect(name: str) -> GlooLane:
            own = dist.PrefixStore(name, _store_of(ranks, store))
            return GlooLane(own, ranks.index(rank), len(ranks), address)

        lane = connect("up")
        lane.downward = connect("down") if two_way else None
        return lane

    return Transport("gloo", lambda store, _: GlooLane(store, rank, size, address), among)


def _store_of(ranks: list[int], store: dist.Store) -> dist.Store:
    return dist.PrefixStore(f"{ranks[0]}/{ranks[1]}", store)


class _Offer(NamedTuple):
    problem: str
    gpu: str = ""
    orders_launches: bool = False


def _offer(used: list[torch.device]) -> _Offer:
    if reason := nccl_settings.why_unusable():
        return _Offer(f"{reason}. Install a CUDA build of today's torch")
    if len(used) > 1:
        return _Offer(f"its model is on {len(used)} GPUs. Start one rank for each GPU")
    return _Offer("", devices.identity(used[0]), nccl_settings.orders_launches())


def _obstacle(offers: list[_Offer]) -> str:
    """Why NCCL cannot join these ranks, and the fix."""
    for rank, offer in enumerate(offers):
        if offer.problem:
            return f"on rank {rank}, {offer.problem}"
    owners: dict[str, int] = {}
    for rank, offer in enumerate(offers):
        if (first := owners.setdefault(offer.gpu, rank)) != rank:
            return (
                f"ranks {first} and {rank} share a GPU. Give each its own, with "
                "torch.cuda.set_device(ascwfbp.local_rank() % torch.cuda.device_count())"
            )
    return ""


def _mpi_ranks(pool: Pool) -> list[int]:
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
    answers = pool(mine, "Starting MPI")
    fix = "Install mpi4py and launch with mpirun or `horovodrun --mpi`, or use transport='gloo'."
    if unable := [rank for rank, answer in enumerate(answers) if isinstance(answer, str)]:
        raise ValueError(
            f"transport='mpi' fails on {name_ranks(unable)}: {answers[unable[0]]}. {fix}"
        )
    if len(set(answers)) < len(answers):
        raise ValueError(f"transport='mpi' fails: the ranks are not in one MPI job. {fix}")
    return answers
