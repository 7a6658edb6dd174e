"""Notices that a gradient has been replaced or written to."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ascwfbp.compat.torch_private import grad_of, version

Grads = list[torch.Tensor | None]


# These run for every gradient in every step, so the usual case stays out of Python loops.
def grads_of(parameters: Iterable[torch.Tensor]) -> Grads:
    return list(map(grad_of, parameters))


class Snapshot(NamedTuple):
    grads: Grads
    versions: list[int]  # Each one's count of in-place changes, or -1 for a missing one.

    @classmethod
    def of(cls, grads: Grads) -> Snapshot:
        try:
            return cls(grads, list(map(version, grads)))  # type: ignore[arg-type]
        except AttributeError:
            return cls(grads, [-1 if grad is None else version(grad) for grad in grads])

    def changed(self, now: Snapshot) -> list[int]:
        """The positions that hold another tensor or version by now. `now` may be longer."""
        same_versions = now.versions[: len(self.versions)] == self.versions
        if same_versions and all(map(operator.is_, self.grads, now.grads)):
            return []
        rows = enumerate(zip(*self, *now, strict=False))
        return [i for i, (old, was, new, is_now) in rows if old is not new or was != is_now]
