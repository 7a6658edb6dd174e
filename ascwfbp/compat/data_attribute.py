"""Counts the uses of parameters' `.data`, through which a write escapes their version counters.

While any parameter is counted, `nn.Parameter.data` is a property of ours.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import Leaf, is_unwatched

_TORCHS: Any = torch.Tensor.data
_CLASSES: tuple[Any, ...] = (nn.Parameter, Leaf)
_live: weakref.WeakSet[DataUses] = weakref.WeakSet()


class DataUses:
    """It counts for as long as it lives. The caller keeps the tensors alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self._counts = np.zeros(len(tensors), np.int64)
        self._kept: weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]
        self._kept = weakref.WeakValueDictionary()
        if tensors:
            _live.add(self)
            weakref.finalize(self, _restore_if_idle)
            for kind in _CLASSES:
                kind.data = _DATA

    def counts(self) -> NDArray[np.int64]:
        """For each tensor, its uses and the writes to those results that the script has kept."""
        counts = self._counts.copy()
        for (place, _), alias in list(self._kept.items()):
            counts[place] += 0 if alias.is_inference() else torch_private.version(alias)
        return counts

    def used(self, parameter: torch.Tensor, alias: torch.Tensor) -> None:
        if (place := self._places.get(id(parameter))) is not None:
            self._counts[place] += 1
            self._kept[place, id(alias)] = alias


@torch_private.never_compiled
def _get(parameter: torch.Tensor) -> torch.Tensor:
    alias: torch.Tensor = _TORCHS.__get__(parameter)
    _note(parameter, alias)
    return alias


@torch_private.outside_compiler
def _note(parameter: torch.Tensor, alias: torch.Tensor) -> None:
    if not is_unwatched():
        for uses in list(_live):
            uses.used(parameter, alias)


def _restore_if_idle() -> None:
    if not list(_live) and "data" in vars(nn.Parameter):
        for kind in _CLASSES:
            del kind.data


_DATA = property(_get, _TORCHS.__set__)
