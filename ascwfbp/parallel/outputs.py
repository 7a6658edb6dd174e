"""Sees backward enter the model through its outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ascwfbp.parallel.collector import Collector
from ascwfbp.profiler.graph.torch_private import flatten, unflatten
from ascwfbp.spread.lockstep import Lockstep

LOSS_FIX = (
    "Every rank must take the same loss from it, with the same targets, attributes and seeds for "
    "what the loss or Python's code draws. To give each rank a batch and a loss of its own, pass "
    "split_batch=True."
)


def watch(
    outputs: Sequence[Tensor],
    shared: Sequence[bool],
    parts: int,
    gradients: Collector,
    lockstep: Lockstep,
) -> list[Tensor]:
    """The outputs, such that a backward through them begins `gradients`.

    A gradient that is not `shared` by the ranks is one term of the mean of their losses.
    """
    if not any(output.requires_grad for output in outputs):
        return list(outputs)
    probe = torch.zeros((), device="cpu", requires_grad=True)
    anchor = _Anchor.apply(gradients, [probe], *gradients.parameters())

    def enter(number: int, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A layout has no double backward. Leave create_graph=True out, or train this model "
                "with ascwfbp.Optimizer."
            )
        if shared[number]:
            _compare(lockstep, number, grad)
        gradients.begin()
        return grad if shared[number] else grad * (1 / parts)

    return [
        _Watched.apply(x, functools.partial(enter, at), anchor, probe) if x.requires_grad else x
        for at, x in enumerate(outputs)
    ]


def watch_whole(result: Any, lockstep: Lockstep) -> Any:
    """Where each rank runs the model itself, only the losses can part them."""
    leaves, structure = flatten(result)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            leaves[at] = _Watched.apply(leaf, functools.partial(_compare, lockstep, at), None, None)
    return unflatten(leaves, structure)


def _compare(lockstep: Lockstep, number: int, grad: Tensor) -> Tensor:
    lockstep.check({"the call": "backward"}, {f"the gradient of output {number}": grad}, LOSS_FIX)
    return grad


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, enter: Callable[..., Tensor], _: Any, probe: Any
    ) -> Tensor:
        ctx.enter, ctx.sign = enter, None if probe is None else probe.detach()
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        return ctx.enter(grad), None, None, ctx.sign


class _Anchor(torch.autograd.Function):
    """Ties the parameters to the outputs, so that autograd comes here before it comes to them.

    A pass for chosen tensors skips the probe, as it would the leaves that gather the gradients.
    """

    @staticmethod
    def forward(ctx: Any, gradients: Collector, probe: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.probe = gradients, probe[0]
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        reached, ctx.probe.grad = ctx.probe.grad is not None, None
        if not reached:
            raise RuntimeError(
                "Under a layout, torch.autograd.grad() and backward(inputs=) cannot give the "
                "parameters' gradients. Call backward() without inputs=, and read .grad."
            )
        ctx.gradients.hooks.hold()
        return (None,) * len(ctx.needs_input_grad)
