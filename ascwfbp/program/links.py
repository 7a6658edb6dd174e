"""A program's collectives on one group's lanes. Each is started, and waited for later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.spread.lockstep import Lockstep

LANES = 4
Wait = Callable[[], None]


def done() -> None:
    pass


class Link:
    """Every rank of the group makes the same calls. A group of one needs no lanes.

    The halves are exchanges, since a program's parts are strided tiles and not one flat buffer.
    """

    def __init__(self, lanes: Lanes | None, lockstep: Lockstep | None, count: int) -> None:
        self._lanes, self.lockstep, self._count, self._turn = lanes, lockstep, count, 0
        self._rank, self._size = (lanes.rank, lanes.size) if lanes else (0, 1)

    def all_reduce(self, buffer: torch.Tensor) -> Wait:
        if (lanes := self._lanes) is None or not buffer.numel():
            return done
        dense = buffer.contiguous()
        work = lanes.all_reduce(self._next_lane(), dense.view(-1), awaited=True)

        def wait() -> None:
            lanes.wait(work, "A program's all_reduce")
            if dense is not buffer:
                buffer.copy_(dense)

        return wait

    def reduce_scatter(self, parts: Sequence[torch.Tensor], out: torch.Tensor) -> Wait:
        """Leave in `out` the sum of the parts that the ranks hold for this one."""
        own = parts[self._rank]
        if self._size == 1:
            out.copy_(own)
            return done
        direct = self._size == 2 and out.is_contiguous() and out.data_ptr() != own.data_ptr()
        copies = out if direct else out.new_empty((self._size - 1, *out.shape))
        lengths = [out.numel()] * self._size
        arrive = self._trade("reduce_scatter", parts, copies, lengths, parts[0].nbytes)

        def wait() -> None:
            arrive()
            first, *others = [out] if direct else copies
            torch.add(own, first, out=out)
            for other in others:
                out.add_(other)

        return wait

    def all_gather(self, parts: Sequence[torch.Tensor]) -> Wait:
        """Fill each other rank's part with what it holds there."""
        if self._size == 1:
            return done
        others = [part for rank, part in enumerate(parts) if rank != self._rank]
        lengths = [part.numel() for part in others]
        direct = self._size == 2 and others[0].is_contiguous()
        incoming = others[0] if direct else others[0].new_empty(sum(lengths))
        copies, received = [parts[self._rank]] * self._size, [part.numel() for part in parts]
        arrive = self._trade("all_gather", copies, incoming, received, parts[0].nbytes)

        def wait() -> None:
            arrive()
            for part, run in zip(others, incoming.split(lengths), strict=True):
                part.copy_(run.view_as(part))

        return arrive if direct else wait

    def send(self, tensor: torch.Tensor) -> Wait:
        """To the other rank of a pair."""
        outgoing = tensor.contiguous().view(-1)
        lengths = [0, len(outgoing)] if self._rank == 0 else [len(outgoing), 0]
        return self._exchange("send", outgoing, lengths, outgoing[:0], [0, 0])

    def receive(self, out: torch.Tensor) -> Wait:
        dense = out if out.is_contiguous() else out.new_empty(out.shape)
        incoming = dense.view(-1)
        lengths = [0, len(incoming)] if self._rank == 0 else [len(incoming), 0]
        arrive = self._exchange("send", incoming[:0], [0, 0], incoming, lengths)

        def wait() -> None:
            arrive()
            out.copy_(dense)

        return arrive if dense is out else wait

    def _trade(
        self,
        name: str,
        pieces: Sequence[torch.Tensor],
        incoming: torch.Tensor,
        received: list[int],
        run_bytes: int,
    ) -> Wait:
        """Send every other rank its piece. `run_bytes` must be the same on all ranks."""
        runs = [piece.reshape(-1) for other, piece in enumerate(pieces) if other != self._rank]
        outgoing = runs[0].contiguous() if self._size == 2 else torch.cat(runs)
        sent = [piece.numel() for piece in pieces]
        sent[self._rank] = received[self._rank] = 0
        return self._exchange(name, outgoing, sent, incoming.view(-1), received, run_bytes)

    def _exchange(self, name: str, *runs: Any) -> Wait:
        assert self._lanes is not None
        work = self._lanes.exchange(self._next_lane(), *runs)
        return functools.partial(self._lanes.wait, work, f"A program's {name}")

    def _next_lane(self) -> int:
        """Nothing is sent until the ranks are known to run the same program."""
        if self.lockstep is not None:
            self.lockstep.settle()
        self._turn += 1
        return self._turn % self._count
