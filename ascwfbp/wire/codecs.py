"""What a codec provides, and which one serves a format on a device."""

from __future__ import annotations

from typing import Protocol

import torch

from ascwfbp.wire.compiled import Compiled, has_kernels
from ascwfbp.wire.formats import BITS
from ascwfbp.wire.operators import Bfloat16, WholeNumbers


class Codec(Protocol):
    """`values` are flat float32, and `data` has the bytes that `room` asks for.

    A narrow format rounds up or down at random, so that the mean of its errors is zero. The random
    numbers are the codec's own. Zeros, infinities and NaN stay what they are.
    """

    wire: str

    def encode(self, values: torch.Tensor, data: torch.Tensor) -> int:
        """Returns how many bytes it has filled."""

    def decode(self, data: torch.Tensor, values: torch.Tensor, add: bool = False) -> None: ...


def is_coded(wire: str, dtype: torch.dtype) -> bool:
    """Whether a format would make values of this type any smaller."""
    return dtype is torch.float32 if wire == "lossless" else BITS[wire] < 8 * dtype.itemsize


def codec_for(wire: str, device: torch.device, seed: int) -> Codec:
    """Only the CPU has "lossless", and only if it `has_kernels`."""
    if device.type == "cpu" and has_kernels():
        return Compiled(wire, seed)
    return in_operators(wire, device, seed)


def in_operators(wire: str, device: torch.device, seed: int) -> Codec:
    generator = torch.Generator(device).manual_seed(seed)
    return Bfloat16(generator) if wire == "bf16" else WholeNumbers(wire, generator)
