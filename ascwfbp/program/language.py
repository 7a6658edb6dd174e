"""The words of the compute language that torch lacks: inputs, state and collectives."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.program import collectives, operators
from ascwfbp.program.layouts import Layout, Local, ProgramError, Replicated, Sliced
from ascwfbp.program.nodes import Node
from ascwfbp.program.tensor import Tensor, Value, node_of


def input(
    name: str,
    shape: Sequence[int],
    layout: Layout,
    dtype: torch.dtype | None = None,
    *,
    ranks: Iterable[int] | None = None,
    requires_grad: bool = False,
) -> Value:
    """A tensor that each call passes by this name. `shape` is that of the whole tensor."""
    return _source("input", name, shape, layout, dtype, ranks, requires_grad)


def state(
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    *,
    ranks: Iterable[int] | None = None,
) -> Value:
    """A Replicated tensor that starts at zero and stays in the runner, which may slice it."""
    return _source("state", name, shape, Replicated, dtype, ranks, False)


def all_reduce(x: Value) -> Value:
    """The sum of a Local tensor over its ranks, Replicated."""
    return Tensor(collectives.all_reduce(node_of(x)))


def reduce_scatter(x: Value, dim: int = 0) -> Value:
    """The sum of a Local tensor over its ranks, Sliced along `dim`."""
    return Tensor(collectives.reduce_scatter(node_of(x), dim))


def all_gather(x: Value) -> Value:
    """A Sliced tensor, Replicated."""
    return Tensor(collectives.all_gather(node_of(x)))


def send(x: Value, to: Iterable[int]) -> Value:
    """The same tensor as these ranks receive it: the first from its group's first, and so on."""
    return Tensor(collectives.send(node_of(x), to))


def _source(
    kind: str, name: Any, shape: Any, layout: Any, dtype: Any, ranks: Any, requires_grad: bool
) -> Value:
    if not isinstance(name, str) or not name.isidentifier():
        raise ProgramError(f"The name {name!r} cannot be a keyword argument. Give one such as 'x'.")
    try:
        lengths = tuple(map(operator.index, shape))
    except TypeError:
        lengths = (0,)
    if min(lengths, default=1) < 1:
        raise ProgramError(f"The shape of {name} is {shape!r}. Give lengths above 0, as in (8, 4).")
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not isinstance(dtype, torch.dtype) or dtype.is_complex:
        raise ProgramError(f"The dtype of {name} is {dtype!r}. Give a real one, as torch.float32.")
    if requires_grad and not dtype.is_floating_point:
        raise ProgramError(f"{name} is {dtype}, which has no gradient. Leave requires_grad out.")
    if not isinstance(layout, Sliced) and layout not in (Replicated, Local):
        raise ProgramError(
            f"The layout of {name} is {layout!r}. Give Sliced(0), Replicated or Local."
        )
    group = None if ranks is None else collectives.read_ranks(ranks)
    handle = Tensor(Node(kind, name, lengths, dtype, layout, group, requires_grad=requires_grad))
    if isinstance(layout, Sliced):
        layout = Sliced(operators.dimension(handle.node, layout.dim))
    handle.node = replace(handle.node, layout=layout, origin=handle)
    return handle
