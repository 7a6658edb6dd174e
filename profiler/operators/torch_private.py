"""The private torch names that timing a graph's operators needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._guards import tracing
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Operators run as they are written, even when called from inside torch.compile."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        tracing(None),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def example_of(number: Any) -> Any:
    """A symbolic number's value in the example, without a guard. 1 if it depends on the data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    hint = number.node.hint
    return number.node.pytype(1 if hint is None else hint)
