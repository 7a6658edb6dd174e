"""Keeps what tuning allocates and frees from raising a CPU rank's peak of memory."""

from __future__ import annotations

import ctypes
import mmap

import torch

SMALLEST_BYTES = 256 << 10


def own_pages(length: int, dtype: torch.dtype, device: str | torch.device) -> torch.Tensor:
    """Like `torch.empty`, but outside the CPU's heap, so that freeing it gives the memory back.

    In the heap it would leave holes, over which the gradients of later steps would spread.
    """
    size = length * dtype.itemsize
    if size < SMALLEST_BYTES or torch.device(device).type != "cpu":
        return torch.empty(length, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype)


def return_holes() -> None:
    """Make glibc give back what has been freed in the middle of its heap."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
