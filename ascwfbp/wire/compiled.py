"""Codecs on the loops of kernels.c, which pip builds if it finds a C compiler."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import random

import torch

from ascwfbp.wire.formats import room

_ARGUMENTS = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_uint32


@functools.cache
def _library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("ascwfbp.wire._kernels")
    return ctypes.CDLL(spec.origin) if spec else None


def has_kernels() -> bool:
    return _library() is not None


class Compiled:
    """For the CPU's memory. Other threads run meanwhile."""

    def __init__(self, wire: str, seed: int) -> None:
        self.wire, self._seeds = wire, random.Random(seed)
        self._encode, self._decode = (
            getattr(_library(), f"{way}code_{wire}") for way in ("en", "de")
        )
        self._encode.argtypes, self._encode.restype = _ARGUMENTS, ctypes.c_int64
        self._decode.argtypes, self._decode.restype = _ARGUMENTS, None

    def encode(self, values: torch.Tensor, data: torch.Tensor) -> int:
        self._check(values, data)
        seed = self._seeds.getrandbits(32)
        return int(self._encode(values.data_ptr(), values.numel(), data.data_ptr(), seed))

    def decode(self, data: torch.Tensor, values: torch.Tensor, add: bool = False) -> None:
        self._check(values, data)
        self._decode(data.data_ptr(), values.numel(), values.data_ptr(), add)

    def _check(self, values: torch.Tensor, data: torch.Tensor) -> None:
        """The loops see nothing but addresses."""
        assert values.dtype is torch.float32 and values.is_cpu and values.is_contiguous()
        assert data.is_cpu and data.nbytes >= room(self.wire, values.numel())
