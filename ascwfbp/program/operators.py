"""Builds the nodes that compute, and infers their shapes and layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.program.layouts import Layout, Local, ProgramError, Replicated, Sliced
from ascwfbp.program.nodes import Call, Labels, Node, Slot, same


def compute(
    kind: str,
    name: str,
    call: Call,
    operands: Sequence[Node],
    labels: Sequence[Labels],
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
) -> Node:
    """Without a dtype, torch is asked for one, which also checks the call's other arguments."""
    if len({operand.ranks for operand in operands}) > 1:
        raise refusal(name, operands, "they lie on different ranks. Move one with send")
    cuts = {
        own[operand.layout.dim]
        for operand, own in zip(operands, labels, strict=True)
        if isinstance(operand.layout, Sliced)
    }
    if None in cuts:
        raise refusal(name, operands, "a sliced dimension cannot be broadcast. Use all_gather")
    if len(cuts) > 1:
        raise refusal(name, operands, "their slices do not line up. Use all_gather on one")
    cut = next(iter(cuts), None)
    layout: Layout = Local if any(operand.layout == Local for operand in operands) else Replicated
    if cut is not None:
        layout = Sliced(cut) if cut >= 0 else Local
    if dtype is None:
        samples = [torch.ones([1] * len(o.shape), dtype=o.dtype, device="cpu") for o in operands]
        try:
            with torch.autocast("cpu", enabled=False):
                dtype = call(*samples).dtype
        except (RuntimeError, TypeError, ValueError) as error:
            raise refusal(name, operands, str(error).splitlines()[0].rstrip(".")) from None
    ranks = operands[0].ranks
    return Node(
        kind, name, tuple(shape), dtype, layout, ranks, tuple(operands), tuple(labels), call, cut
    )


def refusal(name: str, operands: Sequence[Node], reason: str) -> ProgramError:
    return ProgramError(
        f"Cannot take {name} of {' and '.join(map(Node.describe, operands))}: {reason}."
    )


def straight(node: Node) -> Labels:
    return tuple(range(len(node.shape)))


def pointwise(
    function: Callable[..., Any], *args: Any, name: str = "", kwargs: Mapping[str, Any] = {}
) -> Node:
    name, operands = name or function.__name__, []

    def slot(value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        operands.append(value)
        return Slot(len(operands) - 1)

    call = Call(function, tuple(map(slot, args)), {key: slot(v) for key, v in kwargs.items()})
    shape = _broadcast(name, operands, [operand.shape for operand in operands])
    labels = [_aligned(operand.shape, shape) for operand in operands]
    return compute("pointwise", name, call, operands, labels, shape)


def cast(x: Node, dtype: torch.dtype) -> Node:
    if not isinstance(dtype, torch.dtype):
        raise ProgramError(f"A program's to takes a dtype, not {dtype!r}. Give device= to tune.")
    return x if x.dtype == dtype else pointwise(to, x, dtype)


def to(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


def assign(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(old).copy_(new)


def matmul(a: Node, b: Node) -> Node:
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise refusal("matmul", (a, b), "it needs the shapes [..., n, k] and [..., k, m]")
    batch = _broadcast("matmul", (a, b), [a.shape[:-2], b.shape[:-2]])
    labels = [
        (*_aligned(a.shape[:-2], batch), len(batch), -1),
        (*_aligned(b.shape[:-2], batch), -1, len(batch) + 1),
    ]
    shape = (*batch, a.shape[-2], b.shape[-1])
    return compute(
        "matmul", "matmul", Call(torch.matmul, (Slot(0), Slot(1))), (a, b), labels, shape
    )


def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    first, second = dimension(x, first), dimension(x, second)
    order = tuple({first: second, second: first}.get(dim, dim) for dim in range(len(x.shape)))
    call = Call(torch.transpose, (Slot(0), first, second))
    return compute("view", "transpose", call, [x], [order], [x.shape[dim] for dim in order])


def relabel(x: Node, layout: Layout) -> Node:
    """A Replicated value as each rank's own, or as each rank's slice of it. Nothing is sent."""
    if x.layout == layout:
        return x
    node = compute("view", "own", Call(same), [x], [straight(x)], x.shape)
    return replace(node, layout=layout, cut=layout.dim if isinstance(layout, Sliced) else None)


def add_up(x: Node, dims: Sequence[int], keepdim: bool = False) -> Node:
    """Each rank's sum of what it holds: Local, where a sliced dimension is summed."""
    if not dims:
        return x
    kept = [dim for dim in range(len(x.shape)) if keepdim or dim not in dims]
    labels = tuple(-1 - dim if dim in dims else kept.index(dim) for dim in range(len(x.shape)))
    shape = [1 if dim in dims else x.shape[dim] for dim in kept]
    call = Call(torch.sum, (Slot(0), tuple(dims), keepdim))
    node = compute("sum", "sum", call, [x], [labels], shape)
    return replace(node, whole=frozenset(dims if keepdim else ()))


def rowwise(name: str, call: Call, operands: Sequence[Node], dims: Sequence[int]) -> Node:
    """An operator that keeps the shape, and needs all of each row along `dims`."""
    first = operands[0]
    if not first.dtype.is_floating_point:
        raise refusal(name, operands, "it needs floating-point values")
    labels = [straight(operand) for operand in operands]
    node = compute("rowwise", name, call, operands, labels, first.shape, first.dtype)
    if node.cut in dims:
        raise refusal(name, operands, "each rank holds only part of a row. Use all_gather")
    return replace(node, whole=frozenset(dims))


def dimension(x: Node, dim: Any) -> int:
    if not isinstance(dim, int) or not -len(x.shape) <= dim < len(x.shape):
        raise ProgramError(f"{x.describe()} has no dimension {dim!r}. Give one that it has.")
    return dim % len(x.shape)


def count(x: Node, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _broadcast(
    name: str, operands: Sequence[Node], shapes: Sequence[tuple[int, ...]]
) -> tuple[int, ...]:
    result = []
    for place in range(-max(map(len, shapes)), 0):
        lengths = {shape[place] for shape in shapes if len(shape) >= -place} - {1}
        if len(lengths) > 1:
            raise refusal(name, operands, "their shapes do not broadcast")
        result.append(max(lengths, default=1))
    return tuple(result)


def _aligned(shape: tuple[int, ...], result: tuple[int, ...]) -> Labels:
    dims = enumerate(shape, start=len(result) - len(shape))
    return tuple(dim if length == result[dim] else None for dim, length in dims)
