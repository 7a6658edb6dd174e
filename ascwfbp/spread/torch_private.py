"""The private torch names that layouts and programs share. A test fails when one of them moves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own memory, outside autograd. A plain tensor is its own part."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def intercept(function: Any, handler: Callable[..., Any]) -> None:
    """From now on a clipping function calls `handler(original, ...)`.

    It is changed inside its wrapper, since a script may have imported it by name already.
    """
    cell = function.__closure__[function.__code__.co_freevars.index("func")]
    cell.cell_contents = functools.partial(handler, cell.cell_contents)
