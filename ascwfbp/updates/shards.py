"""This rank's part of each message: the weights that it updates, and keeps optimizer state for.

Of a group that is all-reduced, every rank has the whole as its part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.pages import own_pages
from ascwfbp.lanes import Lanes
from ascwfbp.reducer import Buffers, Entry, Group, Run
from ascwfbp.updates.stepper import Stepper

# An update's temporaries are of this size. Larger ones miss the cache, and leave larger holes.
CPU_PIECE_BYTES = 1 << 20
MARK = "_ascwfbp_piece"
NOT_CONSOLIDATED = (
    "With shard=True each rank holds only a part of the optimizer's state. Call "
    "optimizer.consolidate_state_dict() on every rank first. Then any rank can use or save it "
    "until the next step. If the sharding optimizer has been closed or dropped without "
    "that call, the other parts are gone: load a checkpoint, or call optimizer.state.clear()."
)


@dataclass(frozen=True, eq=False)
class Piece:
    """A run of one parameter's elements. `weights`, in the buffer, is its key in the state."""

    run: Run
    entry: Entry
    weights: torch.Tensor

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """The piece's elements of a tensor that is shaped like its parameter."""
        template, whole = self.entry.template, whole.to_dense() if whole.is_sparse else whole
        if whole.stride() != template.stride():
            whole = torch.empty_like(template, device=whole.device).copy_(whole)
        offset = whole.storage_offset() + self.run.start
        return whole.as_strided(self.weights.shape, (1,), offset)


class Elsewhere(Mapping[str, Any]):
    """Stands for a parameter's state while other ranks hold parts of it."""

    def _refuse(self, *_: object) -> Any:
        raise RuntimeError(NOT_CONSOLIDATED)

    __reduce_ex__ = _refuse
    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = clear = pop = update = _refuse


def is_piece(key: Any) -> bool:
    return MARK in getattr(key, "__dict__", ())


def refuse_pieces(optimizer: torch.optim.Optimizer, *_: object) -> None:
    state = getattr(optimizer, "state", {})
    if any(is_piece(key) or isinstance(values, Elsewhere) for key, values in state.items()):
        raise RuntimeError(NOT_CONSOLIDATED)


class Shards:
    """The update runs on copies inside the buffers, so a fault leaves no parameter half done."""

    def __init__(self, lanes: Lanes, buffers: Buffers) -> None:
        self.lanes, self.buffers = lanes, buffers
        longest: Counter[tuple[torch.dtype, torch.device]] = Counter()
        for group in buffers.groups:
            lengths: Counter[tuple[torch.dtype, torch.device]] = Counter()
            for message in group.messages:
                lengths[message.dtype, message.device] += len(group.own(message, lanes))
            longest |= lengths
        # The groups are updated one by one, so their gradients can all pass through one place.
        scratch = {key: own_pages(n, *key) for key, n in longest.items()}
        self._moves: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
        self.pieces: list[list[Piece]] = []
        for group in buffers.groups:
            self._moves.append([])
            self.pieces.append([])
            free = dict(scratch)
            for message, runs in zip(group.messages, group.runs, strict=True):
                key, mine = (message.dtype, message.device), group.own(message, lanes)
                if len(mine):
                    gradients, free[key] = free[key][: len(mine)], free[key][len(mine) :]
                    self._moves[-1].append((gradients, mine))
                    self.pieces[-1] += self._cut(group, message, runs, gradients)

    def update(self, number: int, stepper: Stepper, used: list[bool], from_grad: bool) -> None:
        """Replace this rank's sums in a group by new weights. `from_grad`: the sums are `.grad`."""
        pieces = [piece for piece in self.pieces[number] if used[piece.run.index]]
        weights = [piece.weights for piece in pieces]
        if from_grad:
            torch_private.copy_all(weights, [p.of(_grad(p.entry.parameter)) for p in pieces])
        for gradients, mine in self._moves[number]:
            gradients.copy_(mine)
        torch_private.copy_all(weights, [piece.of(piece.entry.parameter) for piece in pieces])
        stepper.step((piece.weights, piece.entry.parameter) for piece in pieces)

    def _cut(
        self, group: Group, message: torch.Tensor, runs: list[Run], gradients: torch.Tensor
    ) -> list[Piece]:
        mine = group.part(message, self.lanes)
        most = CPU_PIECE_BYTES // message.element_size() if message.is_cpu else len(message)
        pieces = []
        for whole in filter(None, (run.within(mine) for run in runs)):
            for run in whole.cut(most):
                weights = message[run.offset : run.offset + run.length].detach()
                weights.grad = gradients[run.offset - mine.start :][: run.length]
                setattr(weights, MARK, True)
                pieces.append(Piece(run, self.buffers.entries[run.index], weights))
        return pieces


def _grad(parameter: torch.Tensor) -> torch.Tensor:
    assert parameter.grad is not None
    return parameter.grad
