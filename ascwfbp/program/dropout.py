"""Dropout whose mask is a hash of a seed and each element's index in the whole tensor.

A rank can so compute any slice or chunk of the mask alone, and backward can compute it again.
"""

from __future__ import annotations

import hashlib
import math
import struct
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.program.layouts import Box, ProgramError
from ascwfbp.program.nodes import Call, Node, Slot
from ascwfbp.program.operators import compute, refusal, straight

WORD = 1 << 32
REMEMBERED_CALLS = 4096


def dropout(x: Node, p: Any) -> Node:
    if not isinstance(p, int | float) or not 0 <= p <= 1:
        raise ProgramError(f"The dropout probability is {p!r}. Give a number from 0 to 1.")
    if not x.dtype.is_floating_point or math.prod(x.shape) > WORD:
        raise refusal("dropout", [x], f"it takes up to {WORD} floating-point values")
    return compute(
        "dropout", "dropout", Call(drop, (Slot(0), p)), [x], [straight(x)], x.shape, x.dtype
    )


def strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def first_index(shape: tuple[int, ...], box: Box) -> int:
    return sum(start * stride for (start, _), stride in zip(box, strides_of(shape), strict=True))


def make_keys(seed: int, site: int, rank: int, device: str) -> torch.Tensor:
    digest = hashlib.blake2b(f"{seed} {site} {rank}".encode(), digest_size=8).digest()
    return torch.tensor(struct.unpack("<II", digest), dtype=torch.int64, device=device)


def drop(
    x: torch.Tensor, p: float, keys: torch.Tensor, first: torch.Tensor, strides: tuple[int, ...]
) -> torch.Tensor:
    index = first
    for dim, stride in enumerate(strides):
        index = index.unsqueeze(-1) + torch.arange(x.shape[dim], device=x.device) * stride
    # 32-bit words in int64, and multipliers below 2**31: no product overflows on any device.
    word = index ^ keys[0]
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & (WORD - 1)
    word = ((word ^ (word >> 15) ^ keys[1]) * 0x735A2D97) & (WORD - 1)
    return torch.where(word >= round(p * WORD), x * (1 / (1 - p) if p < 1 else 0.0), 0)


class Seeds:
    """Counts calls, so that ranks agree whatever their generators hold.

    Activation checkpointing repeats a call during backward, with torch's generator put back. One
    draw from that generator tells which call it repeats.
    """

    def __init__(self, first: int) -> None:
        self.next = first
        self._drawn: dict[int, int] = {}

    def take(self) -> int:
        draw = int(torch.randint(1 << 62, (), device="cpu"))
        if torch_private.backward_id() != -1 and draw in self._drawn:
            return self._drawn[draw]
        seed = self._drawn[draw] = self.next
        self.next += 1
        if len(self._drawn) > REMEMBERED_CALLS:
            del self._drawn[next(iter(self._drawn))]
        return seed
