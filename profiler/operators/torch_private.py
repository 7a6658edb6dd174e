"""The private torch names that this package uses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Operators run as they are written, even when called from inside torch.compile."""
    with _disable_current_modes(), tracing(None), torch._C._DisableAutocast(), torch.no_grad():
        yield


def fake_mode(inputs: Sequence[Any]) -> FakeTensorMode:
    return detect_fake_mode(inputs) or FakeTensorMode(allow_non_fake_inputs=True)


def example_of(number: Any) -> Any:
    """A symbolic number's value in the example, without a guard. 1 if it depends on the data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    hint = number.node.hint
    return number.node.pytype(1 if hint is None else hint)
