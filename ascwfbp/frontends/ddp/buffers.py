"""Gives every rank one rank's buffers, and sends them only if they have changed."""

from __future__ import annotations

import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist

from ascwfbp.base.deadlines import poll
from ascwfbp.base.errors import MismatchError, name_ranks
from ascwfbp.compat.torch_private import copy_all
from ascwfbp.frontends.ddp.torch_private import flatten, unflatten
from ascwfbp.lanes import Lanes, cleanup

WHAT = "Sharing the buffers before a forward"
WAITING = (
    "Waiting for rank 0's buffers, in a forward without gradients (to evaluate alone on another "
    "rank than 0, call model.module),"
)
PIECE_BYTES = 4 << 20  # A store takes values of up to 8 MiB.
LINGER_SECONDS = 2.0


class _Flat:
    """A copy of some buffers' bytes: one run for each type and device."""

    def __init__(self, buffers: Iterable[torch.Tensor]) -> None:
        kinds: dict[object, list[torch.Tensor]] = defaultdict(list)
        for buffer in filter(torch.Tensor.numel, buffers):
            kinds[buffer.dtype, buffer.device].append(buffer)
        self._kinds = list(kinds.values())
        self.runs = [flatten(kind).view(torch.uint8) for kind in self._kinds]
        self.form = zlib.crc32(repr([len(run) for run in self.runs]).encode())

    def equals(self, runs: list[torch.Tensor]) -> bool:
        pairs = list(zip(self.runs, runs, strict=False))
        alike = len(self.runs) == len(runs) and all(a.device == b.device for a, b in pairs)
        return alike and all(torch.equal(*pair) for pair in pairs)

    def write(self, runs: list[torch.Tensor]) -> None:
        """Through `.data`, since an earlier forward's graph may have saved a buffer."""
        for kind, run in zip(self._kinds, runs, strict=True):
            copy_all([buffer.data for buffer in kind], unflatten(run.view(kind[0].dtype), kind))


class Buffers:
    """Building it is a collective. It keeps a copy of the values that the ranks last shared."""

    def __init__(self, lanes: Lanes, store: dist.Store) -> None:
        self._lanes = lanes
        self._store = dist.PrefixStore(f"ascwfbp/{lanes.share(secrets.token_hex(8), WHAT)}", store)
        self._shared: list[torch.Tensor] = []
        self._turn = 0

    @torch.no_grad()
    def share(self, buffers: list[torch.Tensor], root: int, is_due: bool = True) -> None:
        """A collective. As under DDP, it does nothing if every rank has just evaluated."""
        lanes, now = self._lanes, _Flat(buffers)
        rows = torch.zeros(lanes.size, 3, dtype=torch.float64, device="cpu")
        rows[lanes.rank] = rows.new_tensor([now.form, not now.equals(self._shared), is_due])
        lanes.wait(lanes.sum_now(rows.view(-1)), WHAT)
        forms, changed, due = rows.T.tolist()
        self._turn += 1
        if not any(due):
            return
        _require_form([rank for rank, form in enumerate(forms) if form != forms[root]], root)
        if changed[root]:
            for run in now.runs:
                lanes.broadcast_into(run, root, WHAT)
            self._shared = now.runs
        if lanes.rank != root and (changed[root] or changed[lanes.rank]):
            now.write(self._shared)

    @torch.no_grad()
    def share_if_others_come(self, buffers: list[torch.Tensor]) -> None:
        """Rank 0 may be evaluating alone, so it leaves its values in the store and goes on."""
        lanes, store, now = self._lanes, self._store, _Flat(buffers)
        pieces = [piece for run in now.runs for piece in run.split(PIECE_BYTES)]
        if lanes.rank == 0:
            for number, piece in enumerate(pieces):
                store.set(str(number), piece.cpu().numpy().tobytes())
            store.set(f"turn {self._turn}", str(now.form))
            cleanup.linger(store, LINGER_SECONDS)  # Rank 0 may serve it, and be about to end.
            return
        lanes.wait(_Key(store, f"turn {self._turn}"), WAITING)
        _require_form([lanes.rank] * (int(store.get(f"turn {self._turn}")) != now.form), 0)
        for number, piece in enumerate(pieces):
            piece.copy_(torch.frombuffer(bytearray(store.get(str(number))), dtype=torch.uint8))
        now.write(now.runs)


class _Key:
    def __init__(self, store: dist.Store, key: str) -> None:
        self._store, self._key = store, key

    def wait(self, seconds: float) -> bool:
        return poll(self.is_done, seconds)

    def is_done(self) -> bool:
        return bool(self._store.check([self._key]))


def _require_form(others: list[int], root: int) -> None:
    if others:
        raise MismatchError(
            f"The buffers on {name_ranks(others)} have other sizes or types than rank {root}'s, so "
            "they cannot be broadcast. Resize them alike, or pass broadcast_buffers=False."
        )
