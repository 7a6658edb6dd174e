"""Clips by the norm of the whole model's gradient, also from within torch's own function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ascwfbp.base.errors import MismatchError
from ascwfbp.compat.torch_private import intercept
from ascwfbp.spread import torch_private
from ascwfbp.spread.lockstep import ROUNDING
from ascwfbp.spread.marks import Kind, all_marks, real

UNSEEN = (Kind.PART, Kind.OWN)
FIX = "The norm is the whole model's, so every rank must clip alike, and at the same point."


@torch.no_grad()
def clip(parameters: Sequence[torch.Tensor], max_norm: float, order: float) -> torch.Tensor:
    """A collective. A parameter without a mark must have one gradient on all ranks."""
    if not order > 0:
        raise ValueError(f"norm_type is {order!r}. Give a number above 0, or inf.")
    marks, given = all_marks(), set(map(id, parameters))
    lockstep = next(mark.lockstep for key, mark in marks.items() if key in given)
    lockstep.check({"the call": f"clip_grad_norm_({max_norm}, {order})"}, {}, FIX)
    lanes, grads = lockstep.lanes, []
    join = torch.maximum if order == math.inf else torch.add
    power = 1 if order == math.inf else order
    sums = torch.zeros(lanes.size, 2, dtype=torch.float64, device=parameters[0].device)
    for parameter in parameters:
        if (
            parameter.grad is not None
            and (grad := torch_private.local_part(parameter.grad)).numel()
        ):
            grads.append(grad)
            term, mark = (
                torch.linalg.vector_norm(grad, order).to(sums) ** power,
                marks.get(id(parameter)),
            )
            place = lanes.rank, int(mark is None)
            sums[place] = join(
                sums[place], term / mark.copies if mark and order < math.inf else term
            )
    marked, others = lanes.combine(sums.cpu(), "Clipping the gradients").T
    total = join(functools.reduce(join, marked), others.max())
    if others.max() - others.min() > ROUNDING * total:
        raise MismatchError(
            "Some gradients that no program has made differ between the ranks, so the whole "
            "model's norm is unknown. If their parameters are copies, sum those gradients over the "
            "ranks first. If they are slices, pass them to a program as Sliced inputs."
        )
    total = total ** (1 / power)
    factor = float((max_norm / (total + 1e-6)).clamp(max=1))
    for grad in grads if factor != 1 else ():
        grad.mul_(factor)
    return total.to(sums.device, torch.promote_types(parameters[0].dtype, torch.float32))


@functools.cache
def help_torch() -> None:
    """Its functions stay as they are for any parameters of which they see the whole."""
    intercept(torch.nn.utils.clip_grad.clip_grad_norm_, _clip_grad_norm)
    if hasattr(torch.nn.utils, "get_total_norm"):
        intercept(torch.nn.utils.get_total_norm, _get_total_norm)


def _clip_grad_norm(
    original: Callable[..., torch.Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    listed, marks = list(map(real, _listed(parameters))), all_marks()
    if not any(id(p) in marks and marks[id(p)].kind in UNSEEN for p in listed):
        return original(listed or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    total = clip(listed, float(max_norm), float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm of order {norm_type} is non-finite: {total}.")
    return total


def _get_total_norm(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """It is given gradients alone, and a rank that holds none would not know to take part."""
    listed = _listed(tensors)
    unseen = {id(mark.parameter.grad) for mark in all_marks().values() if mark.kind in UNSEEN}
    if not unseen.isdisjoint(map(id, listed)):
        raise RuntimeError(
            "get_total_norm() would see only this rank's part of the gradients. On every rank, "
            "call clip_grad_norm_(parameters, max_norm), with max_norm=inf for the norm alone."
        )
    return original(listed, *args, **kwargs)


def _listed(tensors: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
