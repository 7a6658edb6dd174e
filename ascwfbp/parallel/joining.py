"""Makes the whole batch's values of each rank's own, where ranks run the model's own forward.

A rank's gradient of anything that all ranks hold is one term of a sum over them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ascwfbp.parallel import moving
from ascwfbp.parallel.facts import FIX
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.profiler.graph.parts import soft_targets, target_weight
from ascwfbp.profiler.graph.rewriting import ELEMENT_LOSSES
from ascwfbp.solver.layout.moves import BROADCAST
from ascwfbp.solver.layout.placement import Place

DEPRECATED = ("size_average", "reduce")  # They overrule `reduction`.
CLASSES = {functional.cross_entropy, functional.nll_loss}
LOSSES = CLASSES | {getattr(functional, name) for name in ELEMENT_LOSSES.split()}


class WholeLosses(TorchFunctionMode):
    """Inside, a mean loss is over every rank's targets, however many of them each one has."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._mesh = mesh
        self._means: list[tuple[Tensor, object, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in LOSSES or not kwargs or not _is_mean(kwargs):
            return func(*args, **kwargs or {})
        options = {name: value for name, value in kwargs.items() if name not in DEPRECATED}
        total = func(*args, **options | {"reduction": "sum"})
        mine = total.item(), _count(func, args[0], args[1], kwargs)
        everyones, count = self._mesh.lockstep.add_up({"the call": "a mean loss"}, FIX, *mine)
        value = (everyones / count).to(total)
        mean = _apply(_Mean, total, value, lambda grad: _loss_gradient(grad, self._mesh) / count)
        output = _apply(_Mean, total, value, lambda grad: grad / count)
        self._means.append((mean, mean.grad_fn, output))
        return mean

    def as_output(self, x: Tensor) -> Tensor | None:
        """If `x` is such a mean, unchanged: the same, for a gradient that all ranks get whole.

        Then neither its value nor its gradient has to travel again.
        """
        for mean, node, output in self._means:
            if x is mean and x.grad_fn is node and torch.equal(x, output):
                return output
        return None


def _is_mean(options: dict[str, Any]) -> bool:
    old = tuple(map(options.get, DEPRECATED))
    return bool(options["reduction"] == "mean" if old == (None, None) else False not in old)


def _count(loss: Any, scores: Tensor, target: Tensor, options: dict[str, Any]) -> float:
    if loss not in CLASSES:
        return math.prod(torch.broadcast_shapes(scores.shape, target.shape))
    if target.shape == scores.shape:
        return soft_targets(scores.shape)
    return float(target_weight(target, options["weight"], options["ignore_index"], torch.float64))


def whole(x: Tensor, dimension: int, mesh: Mesh) -> Tensor:
    """The ranks' equal parts, side by side. Every rank must get the same gradient for it."""
    shape = [size * mesh.size if at == dimension else size for at, size in enumerate(x.shape)]
    cut, everywhere = ((label,) * len(mesh.sizes) for label in (dimension, BROADCAST))
    move = moving.mover(mesh, "an output", shape, Place(cut, cut), Place(everywhere, everywhere))
    return move(x) if move else x


def one_of_copies(x: Tensor, mesh: Mesh) -> Tensor:
    """For an output that every rank holds, and gets the whole gradient for."""
    return _apply(_Backward, x, lambda grad: grad / mesh.size) if x.requires_grad else x


def shared(x: Tensor, mesh: Mesh) -> Tensor:
    """For an input that every rank holds, and wants the whole gradient of."""
    if not x.requires_grad:
        return x
    return _apply(_Backward, x, lambda grad: _input_gradient(grad, mesh))


def _input_gradient(grad: Tensor, mesh: Mesh) -> Tensor:
    mesh.lockstep.check({"the call": "the sum of an input's gradient"}, {}, FIX)
    mine = grad.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return mesh.lanes.combine(mine, "Summing an input's gradient").to(grad.device)


def _loss_gradient(grad: Tensor, mesh: Mesh) -> Tensor:
    return mesh.lockstep.add_up({"the call": "the sum of a loss's gradient"}, FIX, grad.item())[0]


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, value: Tensor, change: Any) -> Tensor:
        ctx.change = change
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.change(grad).to(grad), None, None


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Any) -> Tensor:
        ctx.change = change
        return x.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.change(grad), None


def _apply(function: Any, *arguments: Any) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result
