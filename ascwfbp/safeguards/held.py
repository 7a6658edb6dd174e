"""Tells what a script does with a gradient that it was handed before the ranks had averaged it.

Fetching `.grad` does not say whether the script will read it, overwrite it or drop it. So for a
moment the tensor's class is a subclass that intercepts operations.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Container
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import found_in, is_script, unwatched


class Use(enum.Enum):
    ZERO = enum.auto()
    OVERWRITE = enum.auto()
    LINEAR = enum.auto()  # It gives the same result before the average as after.
    READ = enum.auto()


_ATTRIBUTES = "grad_fn shape ndim dtype device layout requires_grad is_cuda is_sparse nbytes"
_METHODS = "size dim numel stride element_size is_contiguous is_complex detach_ requires_grad_"
_NO_VALUE = {
    *(torch.zeros_like, torch.ones_like, torch.empty_like, torch.Tensor.new_zeros),
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}
_VIEWS = "detach view view_as reshape flatten narrow __getitem__"
_ALIASES = {torch.Tensor.data.__get__, *(getattr(torch.Tensor, name) for name in _VIEWS.split())}  # type: ignore[attr-defined]
_LINEAR = "add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __setitem__"
_WRITES = {
    "zero_": Use.ZERO,
    **dict.fromkeys(("copy_", "fill_", "__set__"), Use.OVERWRITE),
    **dict.fromkeys(_LINEAR.split(), Use.LINEAR),
}
_owners: dict[int, tuple[Held, torch.Tensor]] = {}


class Held:
    """Calls `on_use(parameter, use)` before each operation on one of its tensors.

    It also holds the results of the operations that `spreads` names.
    """

    def __init__(
        self, on_use: Callable[[torch.Tensor, Use], None], spreads: Container[str] = ()
    ) -> None:
        self.on_use, self.spreads = on_use, spreads
        self.operation = ""  # The latest one's name, with no underscores around it.
        self.has_aliases = False
        self._tensors: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor, parameter: torch.Tensor) -> bool:
        """False for a tensor whose operations cannot be followed."""
        if type(tensor) is torch.Tensor and not tensor.is_sparse:
            _owners[id(tensor)] = self, parameter
            self._tensors.append(tensor)
            tensor.__class__ = _Gradient
        return type(tensor) is _Gradient

    def release(self) -> None:
        self.has_aliases = False
        while self._tensors:
            tensor = self._tensors.pop()
            tensor.__class__ = torch.Tensor
            del _owners[id(tensor)]


class _Gradient(torch.Tensor):
    @classmethod
    @torch_private.outside_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NO_VALUE or not is_script():
            with torch_private.without_subclasses():
                return func(*args, **kwargs)
        if func in _ALIASES and type(args[0]) is _Gradient:
            held, parameter = _owners[id(args[0])]
            with torch_private.without_subclasses():
                alias = func(*args, **kwargs)
                is_view = alias.untyped_storage() is args[0].untyped_storage()
            if is_view:  # Else it is a copy of the values, and so is made again below.
                held.has_aliases |= held.add(alias, parameter)
                return alias
        name = getattr(func, "__name__", "").removeprefix("_foreach_")
        uses = [
            (tensor, Use.READ)
            for tensor in found_in(_Gradient, (args[1:], {**kwargs, "out": None}))
        ]
        uses += [(tensor, _WRITES.get(name, Use.READ)) for tensor in found_in(_Gradient, args[:1])]
        uses += [(tensor, Use.OVERWRITE) for tensor in found_in(_Gradient, kwargs.get("out"))]
        for tensor, use, (held, parameter) in [(*pair, _owners[id(pair[0])]) for pair in uses]:
            is_part = use is Use.ZERO and tensor.numel() < parameter.numel()
            held.operation = name.strip("_")
            with unwatched():
                held.on_use(parameter, Use.OVERWRITE if is_part else use)
        for tensor, _ in uses:  # The other arguments may be of subclasses too.
            tensor.__class__ = torch.Tensor
        try:
            result = func(*args, **kwargs)
        finally:
            for tensor, _ in uses:
                if id(tensor) in _owners:
                    tensor.__class__ = _Gradient
        for held, parameter in (_owners[id(t)] for t, _ in uses[:1] if id(t) in _owners):
            if held.operation in held.spreads and not any(result is given for given in args):
                for tensor in found_in(torch.Tensor, result):
                    held.add(tensor, parameter)
        return result


torch_private.allow_foreach(_Gradient)
