"""Which parameters get their gradients from a layout or a program, and how the ranks hold them."""

from __future__ import annotations

import enum
import itertools
import weakref
from typing import NamedTuple, Protocol

import torch

from ascwfbp.spread.lockstep import Lockstep


class Kind(enum.Enum):
    COPY = "the same plain tensor on every rank"
    DTENSOR = "a part, which torch knows to be one"
    PART = "a slice, or a tensor that only some ranks hold"
    OWN = "a whole tensor that differs between the ranks"


class Mark(NamedTuple):
    """`copies` is how many ranks hold the values that this one does."""

    parameter: torch.Tensor
    kind: Kind
    copies: float
    lockstep: Lockstep


class Holder(Protocol):
    def marks(self) -> list[Mark]: ...


_holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(holder: Holder) -> None:
    _holders[next(_numbers)] = holder


def all_marks() -> dict[int, Mark]:
    """By each parameter's `id`, in the order of their holders, which is the same on all ranks."""
    return {id(mark.parameter): mark for each in list(_holders.values()) for mark in each.marks()}


def stand_in(tensor: torch.Tensor, parameter: torch.Tensor) -> None:
    vars(tensor)["_ascwfbp_real"] = parameter


def real(tensor: torch.Tensor) -> torch.Tensor:
    """The parameter that a tensor stands in for, or else itself."""
    while (found := vars(tensor).get("_ascwfbp_real")) is not None:
        tensor = found
    return tensor
