"""Puts a program's forward and backward into autograd, as one node."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ascwfbp.program.gradients import Pair
from ascwfbp.program.nodes import Graph
from ascwfbp.program.tuner import Choice


class Training:
    """A program for one set of inputs that need gradients."""

    def __init__(self, pair: Pair, build: Callable[[Graph], Choice]) -> None:
        self.pair = pair
        self.forward, self.backward = build(pair.forward), build(pair.backward)
        # A rank that only receives holds no input, and must still take part in backward.
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)

    def __call__(self, seed: int, inputs: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        step: Any = _Step
        return tuple(step.apply(self, seed, list(inputs), self._anchor, *inputs.values()))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, training: Training, seed: int, names: list[str], anchor: Any, *tensors: Any
    ) -> Any:
        pair, count = training.pair, len(training.pair.differentiable)
        known = dict(zip(names, tensors, strict=True))
        results = training.forward.executable.call(seed, known, {}, "")
        known.update(zip(pair.saved, results[count:], strict=True))
        ctx.needed = [n.name for n in training.backward.executable.sources if n.name in known]
        ctx.save_for_backward(*(known[name] for name in ctx.needed))
        ctx.training, ctx.seed, ctx.names = training, seed, names
        outputs = results[:count]
        ctx.mark_non_differentiable(
            *(out for out, live in zip(outputs, pair.differentiable, strict=True) if not live)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A program has no second derivative. Leave create_graph=True out, or write this "
                "part in plain torch."
            )
        known = dict(zip(ctx.needed, ctx.saved_tensors, strict=True))
        known.update({f"grad {index}": gradient for index, gradient in enumerate(gradients)})
        executable = ctx.training.backward.executable
        with torch.autocast(executable.connection.device.type, enabled=False):
            results = executable.call(ctx.seed, known, {}, "grad ")
        found = dict(zip(ctx.training.pair.inputs, results, strict=True))
        return None, None, None, None, *map(found.get, ctx.names)


def parameter_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """The leaf that a tensor is, or is a cast or a view of as a whole."""
    node: Any = tensor.grad_fn
    while node is not None and not hasattr(node, "variable"):
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) != 1:
            return None
        node = sources[0]
    leaf: torch.Tensor = tensor if node is None else node.variable
    return leaf if leaf.requires_grad and leaf.numel() == tensor.numel() else None
