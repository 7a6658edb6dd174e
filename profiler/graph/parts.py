"""Operators whose parts differ from the whole in more than their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Part = tuple[int, int]  # This rank's number, and how many parts there are.


def embedding(weight: Tensor, ids: Tensor, padding: int, vocabulary: Part) -> Tensor:
    """Zeros for the words that another rank holds."""
    number, count = vocabulary
    if count == 1:
        return torch.embedding(weight, ids, padding)
    rows = len(weight)
    if ids.device.type == "cpu" and bool(((ids < 0) | (ids >= rows * count)).any()):
        raise IndexError(f"An index is outside an embedding of {rows * count} rows.")
    ids, padding = ids - number * rows, padding - number * rows
    elsewhere = (ids < 0) | (ids >= rows)
    found = torch.embedding(weight, ids.clamp(0, rows - 1), padding if 0 <= padding < rows else -1)
    return found.masked_fill(elsewhere.unsqueeze(-1), 0)


def mean(x: Tensor, dims: list[int], keep: bool, dtype: torch.dtype | None, count: int) -> Tensor:
    """This part's share of a mean over `count` elements."""
    result = x.mean(dims, keep, dtype=dtype)
    here = x.numel() // max(result.numel(), 1)
    return result if here == count else result * (here / count)


def soft_targets(shape: Sequence[int]) -> int:
    """What the mean of a classification loss divides by, if its targets are probabilities."""
    return math.prod(shape) // shape[min(1, len(shape) - 1)]


def target_weight(target: Tensor, weight: Tensor | None, ignored: int, dtype: Any) -> Tensor:
    """What the mean of a classification loss divides by."""
    counted = target != ignored
    if weight is None:
        return counted.sum().to(dtype)
    return (weight[target * counted] * counted).sum().to(dtype)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        return new.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """A change that autograd does not see: the new values, with the old ones' gradient."""
    result: Tensor = _Overwrite.apply(old, new.detach())
    return result


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        average, variance = (s.double() for s in torch.batch_norm_update_stats(x, None, None, 0))
        return torch.stack([average, variance + average * average]) * (x.numel() // x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        grad = grad.to(torch.promote_types(x.dtype, torch.float32))
        first, second = grad.view(2, -1, *[1] * (x.dim() - 2))
        return torch.addcmul(first, x, second, value=2).to(x.dtype)


def moments(x: Tensor) -> Tensor:
    """Each channel's sum and sum of squares, in 64 bits: the variance is their difference."""
    result: Tensor = _Moments.apply(x)
    return result


def normalize(
    x: Tensor, sums: Tensor, weight: Tensor | None, bias: Tensor | None, count: int, eps: float
) -> Tensor:
    """Batch norm from the whole batch's `moments`.

    torch's kernel takes the statistics as constants, so their gradient goes through its weight
    and bias, by terms that are 1 and 0.
    """
    average, variance = _statistics(sums, count)
    inverse = torch.rsqrt(variance + eps)
    scale = inverse if weight is None else inverse * weight
    shift = (average.detach() - average) * scale + (0 if bias is None else bias)
    dtype = torch.promote_types(x.dtype, torch.float32)
    given = (average.detach(), variance.detach(), scale / inverse.detach(), shift)
    average, variance, scale, shift = (tensor.to(dtype) for tensor in given)
    return functional.batch_norm(x, average, variance, scale, shift, False, 0, eps)


@torch.no_grad()
def track(sums: Tensor, means: Tensor, variances: Tensor, count: int, momentum: float) -> None:
    average, variance = _statistics(sums, count)
    means.lerp_(average.to(means.dtype), momentum)
    variances.lerp_((variance * (count / (count - 1))).to(variances.dtype), momentum)


def _statistics(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    average, squares = sums / count
    return average, (squares - average * average).clamp(min=0)


def rows(x: Tensor, dim: int, number: Tensor, count: int) -> Tensor:
    """One micro-batch's part of a value that each of them computes whole."""
    return x.chunk(count, dim)[int(number)]
