"""Notices that a gradient has been replaced or written to."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch

from ascwfbp.compat.torch_private import grad_of, version

Grads = list[torch.Tensor | None]


# These run for every gradient in every step, so the usual case stays out of Python loops.
def grads_of(parameters: Iterable[torch.Tensor]) -> Grads:
    return list(map(grad_of, parameters))


def versions_of(grads: Grads) -> list[int]:
    """Each gradient's count of in-place changes, or -1 for a missing one."""
    try:
        return list(map(version, grads))  # type: ignore[arg-type]
    except AttributeError:
        return [-1 if grad is None else version(grad) for grad in grads]


def changed(then: Grads, versions: list[int], now: Grads) -> list[int]:
    """The positions at which `now` is not the tensor `then` at its recorded version."""
    current = versions_of(now)
    if current == versions and all(map(operator.is_, then, now)):
        return []
    return [i for i, grad in enumerate(now) if grad is not then[i] or current[i] != versions[i]]
