"""Times calls on made-up tensors, on the CPU or a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ascwfbp.compat import devices
from ascwfbp.profiler.operators.records import Machine
from ascwfbp.profiler.operators.torch_private import example_of, for_real
from ascwfbp.profiler.timing import seconds_of

_PATTERN_LENGTH = 65521
_STREAM_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}


@dataclass(frozen=True)
class Form:
    """All that a tensor's effect on an operator's time is taken to depend on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Form:
        shape = tuple(map(example_of, tensor.shape))
        if tensor.layout == torch.strided:
            strides = tuple(map(example_of, tensor.stride()))
        else:
            strides = torch.empty(shape, device="meta").stride()
        return cls(shape, strides, tensor.dtype, tensor.device)

    def made_up(self) -> torch.Tensor:
        """Integers are zero, which is always a valid index. Floats keep clear of slow values."""
        steps = zip(self.shape, self.strides, strict=True)
        length = 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)
        pattern = _pattern(self.dtype, self.device)[: max(length, 1)]
        return pattern.repeat(-(-length // len(pattern))).as_strided(self.shape, self.strides)


@functools.cache
def _pattern(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    noise = torch.rand(_PATTERN_LENGTH, generator=torch.Generator().manual_seed(0), device="cpu")
    if dtype == torch.bool:
        return (noise < 0.5).to(device)
    scale = float(dtype.is_floating_point or dtype.is_complex)
    return ((noise + 0.5) * scale).to(device, dtype)


def forms_of(values: Any) -> Any:
    """The same nest of values, with a form for each tensor and a number for each symbol."""
    return map_aggregate(values, _form_of)


def _form_of(value: Any) -> Any:
    return Form.of(value) if torch.is_tensor(value) else example_of(value)


def made_up(forms: Any) -> Any:
    return map_aggregate(forms, lambda form: form.made_up() if isinstance(form, Form) else form)


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Run real operators, and put the random number generators back afterwards."""
    with for_real(), devices.forked_randomness(device):
        yield


def measure_machine(device: torch.device) -> Machine:
    """Times an addition of one element, and one of arrays that overflow the nearer caches."""

    def addition(elements: int) -> float:
        a, b, out = torch.ones(3, elements, dtype=torch.float32, device=device)
        return min(seconds_of(lambda: torch.add(a, b, out=out), device) for _ in range(5))

    elements = _STREAM_ELEMENTS.get(device.type, _STREAM_ELEMENTS["cuda"])
    return Machine(addition(1), addition(elements) / (12 * elements))
