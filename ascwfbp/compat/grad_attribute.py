"""Reports each use of a watched parameter's `.grad`.

While any parameter is watched, `nn.Parameter.grad` is a property of ours. The parameters keep
their class, so forward passes and compiled code see no difference.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from ascwfbp.compat import torch_private
from ascwfbp.compat.torch_private import grad_of, set_grad

# These copy or describe a gradient, and compute nothing from it.
BYSTANDERS = ("torch._", "torch.nn.modules.module", "torch.autograd", "torch.jit", "torch.fx")
CLIPPING = "torch.nn.utils.clip_grad"


class Watcher(Protocol):
    stepped_at: float  # Of those that share a parameter, the last to step answers for it.

    def read(self, parameter: torch.Tensor, caller: FrameType) -> torch.Tensor | None: ...

    def assigned(self, parameter: torch.Tensor, grad: torch.Tensor | None, caller: Any) -> None: ...

    def dropping(self, parameter: torch.Tensor) -> None: ...


@dataclass
class Outside:
    """What the script has done with the gradients of parameters that nobody watches."""

    clips: int = 0  # How often torch has clipped one.
    last_read: int = 0  # The id of a parameter.
    reads: set[int] = field(default_factory=set)  # All such ids, but for an optimizer's reads.
    # By a parameter's id: what to call when the script fetches its gradient, or (True) drops it.
    followers: dict[int, Callable[[torch.Tensor, bool], None]] = field(default_factory=dict)


outside = Outside()
_watchers: dict[int, list[Watcher]] = {}
_unwatched_threads: set[int] = set()


def watch(parameters: Iterable[torch.Tensor], watcher: Watcher) -> bool:
    """False if one is of a tensor subclass, whose uses cannot be seen."""
    parameters = list(parameters)
    for parameter in parameters:
        _watchers.setdefault(id(parameter), []).append(watcher)
        if type(parameter) is torch.Tensor:
            parameter.__class__ = Leaf
    if _watchers and "grad" not in vars(nn.Parameter):
        nn.Parameter.grad = nn.Parameter._grad = _GRAD  # type: ignore[assignment]
    return all(issubclass(type(parameter), nn.Parameter | Leaf) for parameter in parameters)


def unwatch(parameters: Iterable[torch.Tensor], watcher: Watcher) -> None:
    for parameter in parameters:
        _watchers[id(parameter)].remove(watcher)
        if not _watchers[id(parameter)]:
            del _watchers[id(parameter)]
            if type(parameter) is Leaf:
                parameter.__class__ = torch.Tensor  # type: ignore[assignment]
    if not _watchers and "grad" in vars(nn.Parameter):
        del nn.Parameter.grad, nn.Parameter._grad


def watchers_of(parameter: torch.Tensor) -> list[Any]:
    return _watchers.get(id(parameter), [])


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For our own code, and the update, on this thread."""
    if (thread := get_ident()) in _unwatched_threads:
        yield
        return
    _unwatched_threads.add(thread)
    try:
        yield
    finally:
        _unwatched_threads.remove(thread)


@contextlib.contextmanager
def lifted(count: int | None = None) -> Iterator[None]:
    """`unwatched`, for a loop over an optimizer's `count` parameters, where Python would be slow.

    If no other parameter is watched, the property calls torch's own code meanwhile. Taking it off
    the class would cost the class its caches. Benchmarks give no count, to spare a peer the cost.
    """
    lifts = count in (None, len(_watchers)) and not is_unwatched()
    with unwatched():
        try:
            if lifts:
                property.__init__(_GRAD, grad_of, set_grad, _set)
            yield
        finally:
            property.__init__(_GRAD, _get, _set, _set)


def is_unwatched() -> bool:
    return get_ident() in _unwatched_threads


def is_script() -> bool:
    """Inside backward a hook sees this rank's gradient, which is all there is so far."""
    return not is_unwatched() and torch_private.backward_id() == -1


def found_in(kind: type[torch.Tensor], value: Any) -> Iterator[torch.Tensor]:
    """The tensors of exactly this class among an operator's arguments."""
    if type(value) is kind:
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from found_in(kind, member)


@torch_private.never_compiled
def _get(parameter: torch.Tensor) -> torch.Tensor | None:
    if get_ident() in _unwatched_threads:
        return grad_of(parameter)
    caller = sys._getframe(1)
    if (watchers := _watchers.get(id(parameter))) is None:
        outside.last_read, module = id(parameter), caller.f_globals.get("__name__", "")
        if not module.startswith("torch.optim"):
            outside.reads.add(id(parameter))
        if module == CLIPPING and grad_of(parameter) is not None:
            outside.clips += 1
        elif id(parameter) in outside.followers:
            outside.followers[id(parameter)](parameter, caller.f_code.co_name == "zero_grad")
    elif caller.f_code.co_name == "zero_grad":
        for watcher in watchers:
            watcher.dropping(parameter)
    elif is_script() and not caller.f_globals.get("__name__", "").startswith(BYSTANDERS):
        return _read(watchers, parameter, caller)
    return grad_of(parameter)


@torch_private.outside_compiler
def _read(
    watchers: list[Watcher], parameter: torch.Tensor, caller: FrameType
) -> torch.Tensor | None:
    with unwatched():
        return max(watchers, key=lambda watcher: watcher.stepped_at).read(parameter, caller)


@torch_private.never_compiled
def _set(parameter: torch.Tensor, grad: torch.Tensor | None = None) -> None:
    before = grad_of(parameter)
    set_grad(parameter, grad)
    if get_ident() not in _unwatched_threads and (grad is None or grad is not before):
        for watcher in _watchers.get(id(parameter), ()):
            watcher.assigned(parameter, grad, sys._getframe(1).f_code)
        if grad is None and id(parameter) in outside.followers:
            outside.followers[id(parameter)](parameter, True)


_GRAD = property(_get, _set, _set)


class Leaf(torch.Tensor):
    """A plain tensor that is trained. It is copied and saved as the plain tensor that it was."""

    __torch_function__ = nn.Parameter.__torch_function__
    grad = _grad = _GRAD

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(torch.Tensor.__reduce_ex__, protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._as_plain(torch.Tensor.__deepcopy__, memo)

    def _as_plain(self, method: Any, argument: Any) -> Any:
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        try:
            return method(self, argument)
        finally:
            self.__class__ = Leaf


torch_private.allow_foreach(Leaf)
