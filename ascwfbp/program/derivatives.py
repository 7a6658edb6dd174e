"""The derivatives of single operators, as functions of tiles. torch supplies the formulas."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ascwfbp.program import torch_private
from ascwfbp.program.nodes import Call, Node

Function = Callable[..., torch.Tensor]


def of_pointwise(node: Node, index: int) -> tuple[Function | None, list[int]]:
    """A function of the gradient and the listed operands, or None if that changes nothing."""
    if node.name == "to":
        return None, []
    dtypes = [node.dtype if o.dtype.is_floating_point else o.dtype for o in node.operands]

    def pull(gradient: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        def push(x: torch.Tensor) -> torch.Tensor:
            return node.call(*operands[:index], x, *operands[index + 1 :])  # type: ignore[no-any-return]

        return torch.func.vjp(push, operands[index])[1](gradient)[0]  # type: ignore[no-any-return]

    samples = [torch.ones(2, dtype=dtype, device="cpu") for dtype in (node.dtype, *dtypes)]
    module = torch_private.trace(torch.func.functionalize(pull), samples, "real")
    module.graph.eliminate_dead_code()
    module.recompile()
    if module(*samples).data_ptr() == samples[0].data_ptr():
        return None, []
    places = [one for one in module.graph.nodes if one.op == "placeholder"][1:]
    used = [place for place, one in enumerate(places) if one.users]

    def derivative(gradient: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        given = {
            p: x.to(dtypes[p]).expand_as(gradient) for p, x in zip(used, operands, strict=True)
        }
        return module.forward(gradient, *map(given.get, range(len(places))))  # type: ignore[no-any-return]

    return derivative, used


def of_rows(call: Call) -> Function:
    def derivative(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.func.vjp(call, x)[1](gradient)[0]  # type: ignore[no-any-return]

    return derivative


def spread(like: torch.Tensor, gradient: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    for dim in dims:
        gradient = gradient.unsqueeze(dim)
    return gradient.expand_as(like).clone(memory_format=torch.contiguous_format)


def over_rows(a: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A weight's gradient, as one product over all the batch's rows."""
    return a.flatten(0, -2).T @ gradient.flatten(0, -2)
