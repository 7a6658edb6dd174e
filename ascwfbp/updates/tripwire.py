"""Makes any torch operation on a parameter finish that parameter's update first.

While its update is pending, a parameter's class is a subclass that intercepts operations. That
catches what hooks on modules cannot: tied heads, attention's projections, `state_dict()`.
What no subclass can intercept, such as `torch.tensor(p)` or a C++ extension, finds the parameter's
memory withheld.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ascwfbp.compat import torch_private, withheld
from ascwfbp.compat.grad_attribute import found_in

Trip = Callable[[torch.Tensor, bool], None]
"""Disarms a parameter or raises. The flag says that its value is about to be overwritten."""

_ATTRIBUTES = "grad grad_fn shape ndim dtype device layout requires_grad is_leaf is_cuda is_meta"
_METHODS = "size dim numel stride element_size is_floating_point is_complex requires_grad_"
_READ_NO_VALUE = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(torch.Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
UNSEEN_READ = (
    "A parameter was read in a way that overlap= cannot wait for, such as by torch.tensor(p), "
    "TorchScript or a C++ extension, while its update was pending. Call optimizer.flush() first."
)
_trips: dict[int, Trip] = {}


class _Awaited(nn.Parameter):
    @classmethod
    @torch_private.outside_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _READ_NO_VALUE:
            found = list(found_in(_Awaited, (args, kwargs)))
            for parameter in found:
                _trip(parameter, func is torch.Tensor.copy_ and parameter is args[0])
            if found:
                return func(*args, **(kwargs or {}))
        with torch_private.without_subclasses():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        _trip(self)
        return self.__deepcopy__(memo)


def can_arm(parameter: torch.Tensor) -> bool:
    return type(parameter) in (nn.Parameter, _Awaited)


def arm(parameters: Iterable[torch.Tensor], trip: Trip) -> None:
    for parameter in parameters:
        _trip(parameter)  # Another optimizer may share it.
        if type(parameter) is nn.Parameter:
            _trips[id(parameter)] = trip
            parameter.__class__ = _Awaited


def withhold(parameters: Iterable[torch.Tensor]) -> None:
    """Take away the memory of those that are armed, until they are disarmed."""
    withheld.withhold(filter(is_armed, parameters), UNSEEN_READ)


def disarm(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if type(parameter) is _Awaited:
            withheld.give_back(parameter)
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            del _trips[id(parameter)]


def settle(parameters: Iterable[torch.Tensor]) -> None:
    if _trips:
        for parameter in parameters:
            _trip(parameter)


def is_armed(parameter: torch.Tensor) -> bool:
    return type(parameter) is _Awaited


def _trip(parameter: torch.Tensor, overwritten: bool = False) -> None:
    if type(parameter) is _Awaited:
        _trips[id(parameter)](parameter, overwritten)
