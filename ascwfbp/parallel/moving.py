"""Runs the planner's moves on the lanes, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ascwfbp.parallel.mesh import Mesh
from ascwfbp.reducer.buffers import as_message
from ascwfbp.solver.layout import moves
from ascwfbp.solver.layout.placement import Place

Action = Callable[[Tensor], Tensor]
Box = tuple[slice, ...]
ONE_HOP_BYTES, RING_BYTES = 1 << 10, 1 << 20


def mover(mesh: Mesh, name: str, shape: Sequence[int], made: Place, used: Place) -> Action | None:
    """None where neither the value nor its gradient has anywhere to go."""
    forward = actions(mesh, f"Moving {name!r}", shape, made.labels, used.labels)
    if made.gradient is None or used.gradient is None:
        return (lambda x: run(forward, x)) if forward else None
    what = f"Moving the gradient of {name!r}"
    backward = actions(mesh, what, shape, used.gradient, made.gradient)
    apply: Callable[..., Tensor] = _Move.apply
    return (lambda x: apply(x, forward, backward)) if forward or backward else None


def actions(
    mesh: Mesh, what: str, shape: Sequence[int], source: moves.Labels, target: moves.Labels
) -> list[Action]:
    found = (_action(mesh, what, shape, step) for step in moves.move(mesh.sizes, source, target))
    return [action for action in found if action is not None]


def run(steps: Sequence[Action], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x


class _Move(torch.autograd.Function):
    """Every rank has the same autograd graph, so backward reaches the moves in one order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: list[Action], backward: list[Action]) -> Tensor:
        ctx.steps = backward
        return run(forward, x.detach())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return run(ctx.steps, grad), None, None


def _action(mesh: Mesh, what: str, shape: Sequence[int], step: moves.Step) -> Action | None:
    ranks = mesh.along(step.axes)
    if len(ranks) == 1:
        before, after = mesh.box(shape, step.before), mesh.box(shape, step.after)
        index = _inside(after, before)
        return None if before == after else lambda x: x[index]
    if step.kind == moves.MASK:
        return (lambda x: x) if mesh.lanes.rank == ranks[0] else torch.zeros_like
    if step.kind == moves.ALL_REDUCE:
        return lambda x: _all_reduce(mesh, ranks, what, x)
    return _Exchange(mesh, ranks, what, shape, step)


def _all_reduce(mesh: Mesh, ranks: tuple[int, ...], what: str, x: Tensor) -> Tensor:
    lanes = mesh.among(ranks)
    if len(ranks) == 2 and x.nbytes < RING_BYTES and not x.is_cuda:
        mine = x.contiguous().view(-1)
        other, lengths = torch.empty_like(mine), [len(mine)] * 2
        lengths[lanes.rank] = 0
        lanes.wait(lanes.exchange(0, mine, lengths, other, lengths, run_bytes=x.nbytes), what)
        return other.add_(mine).view(x.shape)
    total = x.clone(memory_format=torch.contiguous_format)
    flat = as_message(total.view(-1))
    if not ONE_HOP_BYTES < flat.nbytes < RING_BYTES or flat.is_cuda:
        lanes.wait(lanes.all_reduce(0, flat, awaited=True), what)
    else:  # A ring's bytes, in two hops where the ring has 2 (N - 1).
        lanes.wait(lanes.reduce_scatter(0, flat), what)
        lanes.wait(lanes.all_gather(0, flat), what)
    return total


class _Exchange:
    """Each rank gets from each other what that one holds of its new part."""

    def __init__(
        self, mesh: Mesh, ranks: tuple[int, ...], what: str, shape: Sequence[int], step: moves.Step
    ) -> None:
        self._mesh, self._ranks, self._what = mesh, ranks, what
        self._sums = step.kind == moves.REDUCE_SCATTER
        self._typical_run = int(math.prod(shape) * step.busiest / (len(ranks) - 1))
        self._me = ranks.index(mesh.lanes.rank)
        places = [mesh.coordinates_of(rank) for rank in ranks]
        before = [moves.box(shape, mesh.sizes, step.before, place) for place in places]
        after = [moves.box(shape, mesh.sizes, step.after, place) for place in places]
        self._shape = _lengths(after[self._me])
        self._sent = [_inside(box, before[self._me]) for box in after]
        self._received = [_inside(box, after[self._me]) for box in before]
        self._send_lengths, self._receive_lengths = (
            [0 if at == self._me else math.prod(_lengths(box)) for at, box in enumerate(boxes)]
            for boxes in (self._sent, self._received)
        )

    def __call__(self, x: Tensor) -> Tensor:
        lanes = self._mesh.among(self._ranks)
        outgoing = x.new_empty(sum(self._send_lengths))
        incoming = x.new_empty(sum(self._receive_lengths))
        for box, piece in zip(self._sent, outgoing.split(self._send_lengths), strict=True):
            if len(piece):
                piece.view(_lengths(box)).copy_(x[box])
        runs = (outgoing, self._send_lengths, incoming, self._receive_lengths)
        work = lanes.exchange(0, *runs, run_bytes=self._typical_run * x.element_size())
        result = x.new_zeros(self._shape) if self._sums else x.new_empty(self._shape)
        pieces = list(incoming.split(self._receive_lengths))
        pieces[self._me] = x[self._sent[self._me]]
        lanes.wait(work, self._what)
        put = Tensor.add_ if self._sums else Tensor.copy_
        for box, piece in zip(self._received, pieces, strict=True):  # All round in one order.
            if piece.numel():
                put(result[box], piece.view(_lengths(box)))
        return result


def _inside(box: Box, frame: Box) -> Box:
    """What of a box lies in a frame, counted from the frame's corner."""
    return tuple(
        slice(*(min(max(end, f.start), f.stop) - f.start for end in (b.start, b.stop)))
        for b, f in zip(box, frame, strict=True)
    )


def _lengths(box: Box) -> list[int]:
    return [part.stop - part.start for part in box]
