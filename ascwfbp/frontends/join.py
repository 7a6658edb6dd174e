"""Lets a rank that has run out of data stand in with zeros until the others finish."""

from __future__ import annotations

import functools
import gc
import pickle
import weakref
from concurrent import futures
from typing import Any

import torch

from ascwfbp.base.deadlines import in_background
from ascwfbp.compat import horovod_support, torch_private
from ascwfbp.engine.voting import Intent, Settler
from ascwfbp.frontends.broadcast import send_state, send_tensors
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.agreement import require_same
from ascwfbp.lanes.world import rank
from ascwfbp.safeguards import neighbours
from ascwfbp.safeguards.beside_ddp import BesideDDP
from ascwfbp.safeguards.replicas import Replicas

Optimizer = torch.optim.Optimizer
PROGRESS = ("last_epoch", "_step_count", "_last_lr", "_schedulers")

_live = weakref.WeakKeyDictionary[Optimizer, tuple[Optimizer, Settler, Replicas, BesideDDP]]()


def join() -> int:
    """Call on every rank once its data ends. Returns a rank that was among the last to finish.

    Until all have called it, this rank adds zeros to each step, and the divisor stays the number
    of ranks. Then parameters, optimizer state, LR schedulers and gradient scalers are brought up to
    date from the last.
    """
    gc.collect()  # A dropped optimizer must be gone on every rank, or on none.
    for *_, beside in list(_live.values()):
        beside.refuse_join()
    live = [(optimizer, settler) for optimizer, (_, settler, _, _) in list(_live.items())]
    live = [(optimizer, settler) for optimizer, settler in live if not settler.synchronizer.closed]
    # The other ranks may step their optimizers in any order, so each is served by a thread.
    # Connecting is not: it must happen in one order.
    for _, settler in live:
        settler.synchronizer.ensure_connected()
    live = [(optimizer, settler) for optimizer, settler in live if settler.synchronizer.lanes]
    others = [in_background(functools.partial(_stand_in, settler)) for _, settler in live[1:]]
    missed = [_stand_in(live[0][1])] if live else []
    futures.wait(others)  # Their own waits have deadlines.
    missed += [future.result() for future in others]
    last = [
        _catch_up(*pair, rounds, sum(missed)) for pair, rounds in zip(live, missed, strict=True)
    ]
    return last[0] if last else rank()


def register(
    optimizer: Optimizer,
    original: Optimizer,
    settler: Settler,
    replicas: Replicas,
    beside: BesideDDP,
) -> None:
    """Have `join` serve this optimizer, and `hvd.join`, which by itself serves only Horovod."""
    _live[optimizer] = original, settler, replicas, beside
    if (hvd := horovod_support.loaded()) is not None:
        hvd.join = _horovod_join


def _horovod_join(device: int = -1) -> int:
    handle = horovod_support.start_join(device)
    join()
    return int(horovod_support.loaded().synchronize(handle))


def _stand_in(settler: Settler) -> int:
    """Returns the number of rounds that this rank sat out. The first gets what it accumulated."""
    missed = 0
    while (done := settler.settle(Intent.JOIN)) is not Intent.JOIN:
        missed += 1
        if done is Intent.STEP:
            for parameter in settler.synchronizer.parameters.values():
                torch_private.set_grad(parameter, None)
            settler.updated()
    return missed


def _catch_up(optimizer: Optimizer, settler: Settler, missed: int, in_all: int) -> int:
    synchronizer = settler.synchronizer
    lanes = synchronizer.lanes
    assert lanes is not None
    message = b"%d %d %d %d" % (missed, in_all, synchronizer.step, rank())
    rows = [list(map(int, row.split())) for row in lanes.gather(message, "Joining")]
    source = min(range(lanes.size), key=lambda other: rows[other][:2])
    synchronizer.step = rows[source][2]
    if any(row[0] for row in rows):
        original, _, replicas, _ = _live[optimizer]
        copies = replicas.masters.copies()  # The script has missed its chances to renew them.
        send_tensors(lanes, synchronizer.parameters, source)
        if replicas.freeze_alike:
            _send_frozen(lanes, synchronizer.parameters, source)
        for master, copy in copies.items():
            copy.detach().copy_(master.detach())
        send_state(lanes, optimizer, source)
        _send_companions(lanes, (optimizer, original), source)
        settler.caught_up(lanes, source)
    return rows[source][3]


def _send_frozen(lanes: Lanes, parameters: dict[str, torch.Tensor], source: int) -> None:
    """The script may have frozen or unfrozen a layer in a step that this rank missed."""
    ordered = [parameters[name] for name in sorted(parameters)]
    flags = lanes.broadcast(bytes(p.requires_grad for p in ordered), source, "Joining")
    for parameter, trains in zip(ordered, flags, strict=True):
        parameter.requires_grad_(bool(trains))


def _send_companions(lanes: Lanes, optimizers: tuple[Optimizer, ...], source: int) -> None:
    """The LR schedulers of an optimizer, and all gradient scalers."""
    schedulers = torch.optim.lr_scheduler.LRScheduler
    found = [
        each
        for each in neighbours.instances(schedulers, torch.amp.GradScaler)
        if any(getattr(each, "optimizer", optimizer) is optimizer for optimizer in optimizers)
    ]
    found.sort(key=_settings_of)
    names = {"the list of LR schedulers and scalers": str([type(each).__name__ for each in found])}
    require_same(lanes, names, "Build the same ones on every rank, so that join() can send them.")
    mine = pickle.dumps([each.state_dict() for each in found] if lanes.rank == source else None)
    # State may hold any object. As in Horovod and DDP, a job's ranks trust each other.
    states = pickle.loads(lanes.broadcast(mine, source, "Joining"))
    for each, state in zip(found, states, strict=True):
        if state and lanes.rank != source:
            each.load_state_dict(state)


def _settings_of(companion: Any) -> tuple[str, str]:
    """An order that is the same on all ranks, however far each has come."""
    fixed = {key: value for key, value in vars(companion).items() if key not in PROGRESS}
    numbers = {key: value for key, value in fixed.items() if isinstance(value, int | float | str)}
    return type(companion).__name__, repr(numbers)
