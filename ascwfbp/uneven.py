"""Lets a rank that has run out of data stand in with zeros until the others finish."""

from __future__ import annotations

import functools
import gc
import weakref
from concurrent import futures

import torch

from ascwfbp import horovod_support
from ascwfbp.broadcast import send_state, send_tensors
from ascwfbp.deadlines import in_background
from ascwfbp.reducer import Signal
from ascwfbp.synchronizer import Synchronizer
from ascwfbp.world import rank

_live: weakref.WeakKeyDictionary[torch.optim.Optimizer, Synchronizer] = weakref.WeakKeyDictionary()


def join() -> int:
    """Call on every rank once its data ends. Returns a rank that was among the last to finish.

    Until all have called it, this rank adds zeros to each step, and the divisor stays the number
    of ranks. Then every optimizer's parameters and state are brought up to date from the last.
    """
    gc.collect()  # A dropped optimizer must be gone on every rank, or on none.
    live = [(optimizer, sync) for optimizer, sync in list(_live.items()) if not sync.closed]
    # The other ranks may step their optimizers in any order, so each is served by a thread.
    # Connecting is not: it must happen in one order.
    for _, synchronizer in live:
        synchronizer.ensure_connected()
    live = [(optimizer, sync) for optimizer, sync in live if sync.lanes is not None]
    others = [in_background(functools.partial(_stand_in, sync)) for _, sync in live[1:]]
    missed = [_stand_in(live[0][1])] if live else []
    futures.wait(others)  # Their own waits have deadlines.
    missed += [future.result() for future in others]
    last = [
        _catch_up(*pair, rounds, sum(missed)) for pair, rounds in zip(live, missed, strict=True)
    ]
    return last[0] if last else rank()


def register(optimizer: torch.optim.Optimizer, synchronizer: Synchronizer) -> None:
    """Have `join` serve this optimizer, and `hvd.join`, which by itself serves only Horovod."""
    _live[optimizer] = synchronizer
    if (hvd := horovod_support.loaded()) is not None:
        hvd.join = _horovod_join


def _horovod_join(device: int = -1) -> int:
    handle = horovod_support.start_join(device)
    join()
    return int(horovod_support.loaded().synchronize(handle))


def _stand_in(synchronizer: Synchronizer) -> int:
    """Returns the number of rounds that this rank sat out."""
    missed = 0
    while True:
        for parameter in synchronizer.parameters.values():
            parameter.grad = None
        if Signal.TRAINING not in synchronizer.reduce(Signal.JOINED | Signal.WHOLE):
            synchronizer.gradients_dropped()
            return missed
        missed += 1
        synchronizer.updated()


def _catch_up(
    optimizer: torch.optim.Optimizer, synchronizer: Synchronizer, missed: int, in_all: int
) -> int:
    lanes = synchronizer.lanes
    assert lanes is not None
    message = b"%d %d %d %d" % (missed, in_all, synchronizer.step, rank())
    rows = [list(map(int, row.split())) for row in lanes.gather(message, "Joining")]
    source = min(range(lanes.size), key=lambda other: rows[other][:2])
    synchronizer.step = rows[source][2]
    if any(row[0] for row in rows):
        send_tensors(lanes, synchronizer.parameters, source)
        send_state(lanes, optimizer, source)
    return rows[source][3]
