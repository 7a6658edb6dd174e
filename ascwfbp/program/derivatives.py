"""The derivatives of single operators, as functions of tiles. torch supplies the formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ascwfbp.program import torch_private
from ascwfbp.program.nodes import Call, Node

Derivative = tuple[Callable[..., Any] | None, list[int]]


def of_pointwise(node: Node, index: int) -> Derivative:
    """A function of the gradient and the listed operands, or None if that changes nothing."""
    if node.name == "to":
        return None, []
    dtypes = tuple(node.dtype if o.dtype.is_floating_point else o.dtype for o in node.operands)
    return _trace(node.call, dtypes, index)


@functools.lru_cache(1024)
def _trace(call: Call, dtypes: tuple[torch.dtype, ...], index: int) -> Derivative:
    def pull(gradient: torch.Tensor, *operands: torch.Tensor) -> Any:
        before, after = operands[:index], operands[index + 1 :]
        return _pull(lambda x: call(*before, x, *after), gradient, operands[index])

    samples = [torch.ones(2, dtype=dtype, device="cpu") for dtype in (dtypes[index], *dtypes)]
    module = torch_private.trace(torch.func.functionalize(pull), samples, "real")
    module.graph.eliminate_dead_code()
    module.recompile()
    if module(*samples).data_ptr() == samples[0].data_ptr():
        return None, []
    places = [one for one in module.graph.nodes if one.op == "placeholder"][1:]
    used = [place for place, one in enumerate(places) if one.users]

    def derivative(gradient: torch.Tensor, *operands: torch.Tensor) -> Any:
        pairs = zip(used, operands, strict=True)
        given = {place: x.to(dtypes[place]).expand_as(gradient) for place, x in pairs}
        return module.forward(gradient, *map(given.get, range(len(places))))

    return derivative, used


def of_rows(call: Call) -> Callable[..., Any]:
    def derivative(gradient: torch.Tensor, x: torch.Tensor) -> Any:
        return _pull(call, gradient, x)

    return derivative


def _pull(function: Callable[..., Any], gradient: torch.Tensor, x: torch.Tensor) -> Any:
    return torch.func.vjp(function, x)[1](gradient)[0]


def spread(like: torch.Tensor, gradient: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    for dim in dims:
        gradient = gradient.unsqueeze(dim)
    return gradient.expand_as(like).clone(memory_format=torch.contiguous_format)


def over_rows(a: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A weight's gradient, as one product over all the batch's rows."""
    return a.flatten(0, -2).T @ gradient.flatten(0, -2)
