"""Collectives whose values cross the link in a codec's format.

A rank gets the others' copies of its part, and adds them in float32. It encodes that sum once, and
all ranks take what those bytes decode to. So a value is rounded twice however many ranks there
are, and every rank ends with the same bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ascwfbp.lanes.lane import Lane, LastMove, Moves, Runs, part_of
from ascwfbp.wire import Codec
from ascwfbp.wire.formats import BLOCK, room

Parts = list[torch.Tensor]  # A piece of each rank's part, in float32.


class Coding(NamedTuple):
    codec: Codec
    piece_bytes: int  # A longer buffer goes piece by piece, which bounds the memory.


class Room:
    """Memory that one move after another uses. It grows to the most that any has needed."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        if len(self._bytes) < size or self._bytes.device != device:
            with torch.inference_mode(False):
                self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        return self._bytes[:size]


class Team:
    """Without a coding, each collective is the lane's own."""

    def __init__(self, lane: Lane, rank: int, size: int, runs_ahead: bool = False) -> None:
        """With `runs_ahead` it marks a coded collective's `LastMove`, and takes twice the room."""
        self._lane, self._rank, self._size, self._runs_ahead = lane, rank, size, runs_ahead
        self._others = [other for other in range(size) if other != rank]
        self._rooms = itertools.cycle([(Room(), Room()) for _ in range(1 + runs_ahead)])
        self._scratch = Room()

    def sum(self, buffer: torch.Tensor, coding: Coding | None = None) -> Moves:
        if coding is None:
            yield self._lane.all_reduce(buffer, awaited=True)
        else:
            yield from self._in_pieces(buffer, coding, self._scatter, self._gather)

    def scatter(self, buffer: torch.Tensor, coding: Coding | None = None) -> Moves:
        if coding is None:
            size = self._size * self.own(buffer).nbytes if buffer.is_cpu else 0
            yield self._lane.reduce_scatter(buffer, self._scratch.take(size, buffer.device))
        else:
            yield from self._in_pieces(buffer, coding, self._scatter)

    def gather(self, buffer: torch.Tensor, coding: Coding | None = None) -> Moves:
        if coding is None:
            yield self._lane.all_gather(buffer)
        else:
            yield from self._in_pieces(buffer, coding, self._gather)

    def own(self, buffer: torch.Tensor) -> torch.Tensor:
        return part_of(buffer, self._rank, self._size)

    def _in_pieces(
        self, buffer: torch.Tensor, coding: Coding, *halves: Callable[[Parts, Codec], Moves]
    ) -> Moves:
        every = list(self._pieces(buffer, coding.piece_bytes))
        for pieces in every:
            parts = [piece.float() for piece in pieces]
            for half in halves:
                is_last = self._runs_ahead and pieces is every[-1] and half is halves[-1]
                for move in half(parts, coding.codec):
                    yield LastMove(move) if is_last else move
            if buffer.dtype is not torch.float32:
                for piece, part in zip(pieces, parts, strict=True):
                    piece.copy_(part)

    def _pieces(self, buffer: torch.Tensor, piece_bytes: int) -> Iterator[list[torch.Tensor]]:
        """Of about one length, since a short one would cost a round trip for little."""
        parts = [part_of(buffer, rank, self._size) for rank in range(self._size)]
        if longest := len(parts[-1]):
            count = -(-4 * self._size * longest // piece_bytes)
            length = -(-longest // (count * BLOCK)) * BLOCK
            for start in range(0, longest, length):
                yield [part[start : start + length] for part in parts]

    def _scatter(self, parts: Parts, codec: Codec) -> Moves:
        mine, rooms = parts[self._rank], [room(codec.wire, len(part)) for part in parts]
        leaving, arriving = next(self._rooms)
        outgoing = leaving.take(sum(rooms) - rooms[self._rank], mine.device)
        sent = [0] * self._size
        for other in self._others:
            sent[other] = codec.encode(parts[other], outgoing[sum(sent) :])
        received = [rooms[self._rank] * (rank != self._rank) for rank in range(self._size)]
        runs = _runs(outgoing, sent, arriving, received)
        yield self._lane.exchange(runs, rooms[-1])
        for data in runs.incoming.split(rooms[self._rank]):
            codec.decode(data, mine, add=True)

    def _gather(self, parts: Parts, codec: Codec) -> Moves:
        mine, rooms = parts[self._rank], [room(codec.wire, len(part)) for part in parts]
        leaving, arriving = next(self._rooms)
        outgoing = leaving.take(len(self._others) * rooms[self._rank], mine.device)
        length = codec.encode(mine, outgoing)
        copies = outgoing[: len(self._others) * length].view(len(self._others), length)
        copies[1:] = copies[0]
        sent, received = [length] * self._size, list(rooms)
        sent[self._rank] = received[self._rank] = 0
        runs = _runs(outgoing, sent, arriving, received)
        yield self._lane.exchange(runs, rooms[-1])
        for rank, (data, part) in enumerate(zip(runs.incoming.split(received), parts, strict=True)):
            if rank != self._rank:
                codec.decode(data, part)
            elif codec.wire != "lossless":
                codec.decode(outgoing, part)


def _runs(outgoing: torch.Tensor, sent: list[int], arriving: Room, received: list[int]) -> Runs:
    """A lossless run may be shorter than the room for it, which Gloo and MPI both allow."""
    incoming = arriving.take(sum(received), outgoing.device)
    return Runs(outgoing[: sum(sent)], sent, incoming, received)
