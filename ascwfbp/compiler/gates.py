"""Gives each region an autograd node of its own, so that its gradients arrive as it ends.

A gate stands between some inputs and the compiled forward. In backward, the graph's own node only
leaves its arguments with the gates. Autograd then calls them, newest first, and accumulates each
one's gradients before it calls the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascwfbp.compiler import torch_private
from ascwfbp.compiler.regions import Program, Run


def behind_gates(inputs: Sequence[Any], groups: Sequence[Sequence[int]]) -> list[Any]:
    gated = list(inputs)
    for group in reversed(groups):
        aliases = _gate(group, *(inputs[index] for index in group))
        for index, alias in zip(group, aliases, strict=True):
            gated[index] = alias
    return gated


def hand_over(program: Program | None, arguments: list[Any]) -> bool:
    """In the graph's node. False if the gradients are its own to compute, and the gates' to pass.

    The program may have come or gone since the forward.
    """
    after = {node for node, _ in getattr(torch_private.running_node(), "next_functions", ())}
    found = [node for node in after if hasattr(node, "gated_inputs")]
    run = Run(program, arguments) if program and found else None
    for gate in found:
        gate.run = run
    return run is not None


class Region(torch.autograd.Function):
    """The gate. Profilers show it as RegionBackward."""

    @staticmethod
    def forward(ctx: Any, indices: Sequence[int], *inputs: torch.Tensor) -> Any:
        ctx.gated_inputs, ctx.run = indices, None
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in inputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *passing: Any) -> Any:
        run, ctx.run = ctx.run, None
        if run is None:
            return None, *passing
        if not torch.is_grad_enabled():
            return None, *run.take(ctx.gated_inputs)
        with torch.no_grad():
            gradients = run.take(ctx.gated_inputs)
        return None, *(_final(gradient.detach().requires_grad_()) for gradient in gradients)


class _Final(torch.autograd.Function):
    """Under create_graph=True a gradient must not pass for a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError("Like torch.compile, ascwfbp.compile does not support double backward.")


_gate: Callable[..., Any] = Region.apply
_final: Callable[..., Any] = _Final.apply
