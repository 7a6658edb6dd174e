"""The compiled models of this process, where optimizers find them without loading the compiler."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from ascwfbp.compiler.forward import CompiledForward

changes = 0  # Counts new models and failures, so that a step can tell cheaply that there are none.
_live: weakref.WeakSet[CompiledForward] = weakref.WeakSet()


def add(forward: CompiledForward) -> None:
    _live.add(forward)
    note_change()


def note_change() -> None:
    global changes
    changes += 1


def holding(parameters: Iterable[torch.Tensor]) -> list[CompiledForward]:
    wanted = set(map(id, parameters))
    return [one for one in list(_live) if not wanted.isdisjoint(map(id, one.model.parameters()))]


def modules() -> list[torch.nn.Module]:
    return [one.model for one in list(_live)]
