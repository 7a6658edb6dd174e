"""Each workload as a tuned program, and as a competent user writes it with torch.distributed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn import functional as F

from ascwfbp import program as pg
from examples import program_layer, program_optimizers, program_pipeline
from examples.program_optimizers import BETA1, BETA2, DECAY, EPS

OURS, LR = "program", 1e-3
WIDTH, HIDDEN = 512, 2048
Step = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Contest:
    """With no dropout, each step's first call gives the same result."""

    run: pg.Runner
    steps: dict[str, Step]


def layer(tokens: int, dropout: float, training: bool = False) -> Contest:
    """A transformer's feed-forward block, as Megatron-LM splits it."""
    rank, size = dist.get_rank(), dist.get_world_size()
    x, gradient = torch.randn(2, tokens, WIDTH)
    w1 = pg.Sliced(1).part(torch.randn(WIDTH, HIDDEN) / WIDTH**0.5, rank, size)
    w2 = pg.Sliced(0).part(torch.randn(HIDDEN, WIDTH) / HIDDEN**0.5, rank, size)
    b1, b2 = torch.randn(len(w2)), torch.randn(WIDTH)
    leaves = [tensor.requires_grad_(training) for tensor in (x, w1, b1, w2, b2)]
    run = program_layer.feed_forward(tokens, WIDTH, HIDDEN, dropout).tune(again=True)

    def plain() -> torch.Tensor:
        normal = F.layer_norm(x, (WIDTH,))
        inner = F.gelu(torch.addmm(b1, _sum_in_backward(normal), w1))
        return torch.add(x, F.dropout(_sum_in_forward(inner @ w2).add_(b2), dropout, inplace=True))

    steps: dict[str, Step] = {OURS: lambda: run(x=x, w1=w1, b1=b1, w2=w2, b2=b2), "plain": plain}

    def train(forward: Step) -> Step:
        return lambda: torch.autograd.grad(forward(), leaves, gradient)[0]

    return Contest(run, {name: train(step) for name, step in steps.items()} if training else steps)


class _SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
        return x

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(gradient)
        return gradient


_sum_in_forward: Callable[[torch.Tensor], torch.Tensor] = _SumInForward.apply
_sum_in_backward: Callable[[torch.Tensor], torch.Tensor] = _SumInBackward.apply


def optimizer(length: int, lamb: bool) -> Contest:
    """One flat tensor, so that no peer pays for packing. The peers sum their gradient in place."""
    first = torch.randn(length)
    gradient = torch.randn(length) + dist.get_rank()
    run = program_optimizers.optimizer(length, lamb).tune(again=True)
    weights, count = first.clone(), itertools.count(1)

    def ours() -> torch.Tensor:
        run(gradient=gradient, weights=weights, **program_optimizers.settings(next(count), LR))
        return weights

    if lamb:
        return Contest(run, {OURS: ours, "plain": _lamb(first.clone(), gradient.clone())})
    peers = {kind: _adam(first.clone(), gradient.clone(), kind) for kind in ("fused", "foreach")}
    return Contest(run, {OURS: ours, **peers})


def _adam(weights: torch.Tensor, gradient: torch.Tensor, kind: str) -> Step:
    weights.grad = gradient
    fused = kind == "fused"
    adam = torch.optim.Adam([weights], LR, (BETA1, BETA2), EPS, fused=fused, foreach=not fused)

    def step() -> torch.Tensor:
        dist.all_reduce(gradient)
        gradient.div_(dist.get_world_size())
        adam.step()
        return weights

    return step


def _lamb(weights: torch.Tensor, gradient: torch.Tensor) -> Step:
    """torch has no LAMB. This one works in place and allocates nothing large."""
    m, v, update = torch.zeros(3, len(weights))
    count = itertools.count(1)

    def step() -> torch.Tensor:
        scales = program_optimizers.settings(next(count), LR)
        dist.all_reduce(gradient)
        gradient.div_(dist.get_world_size())
        m.lerp_(gradient, 1 - BETA1)
        v.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        root = scales["v_scale"] ** 0.5
        torch.sqrt(v, out=update).add_(EPS / root)
        scale = scales["m_scale"] / root  # `update` lacks this factor, which the ratio cancels.
        torch.div(m, update, out=update).add_(weights, alpha=DECAY / scale)
        old, new = float(weights.dot(weights)) ** 0.5, float(update.dot(update)) ** 0.5
        return weights.sub_(update, alpha=LR * (old / new if old and new else scale))

    return step


def pipeline(tokens: int, dropout: float) -> Contest:
    rank, half = dist.get_rank(), dist.get_world_size() // 2
    stage = dist.new_group(list(range(half)))
    bias, residual = torch.randn(WIDTH), torch.randn(tokens, WIDTH)
    share = torch.randn(tokens, WIDTH) + rank
    program = program_pipeline.boundary(tokens, WIDTH, range(half), range(half, 2 * half), dropout)
    run = program.tune(again=True)
    inputs = {"share": share, "bias": bias, "residual": residual} if rank < half else {}
    summed, received = share.clone(), torch.empty(tokens, WIDTH)

    def plain() -> torch.Tensor:
        if rank >= half:
            dist.recv(received, rank - half)
            return received
        dist.all_reduce(summed, group=stage)
        dist.send(F.dropout(summed + bias, dropout, inplace=True).add_(residual), rank + half)
        return torch.empty(0)

    return Contest(run, {OURS: lambda: run(**inputs), "plain": plain})


WORKLOADS: dict[str, Callable[[int, float], Contest]] = {
    "layer": layer,
    "training": lambda tokens, dropout: layer(tokens, dropout, training=True),
    "adam": lambda length, dropout: optimizer(length, lamb=False),
    "lamb": lambda length, dropout: optimizer(length, lamb=True),
    "pipeline": pipeline,
}
