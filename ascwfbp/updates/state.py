"""`optimizer.state` under a split update, which tells the updater before the script uses it."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from ascwfbp import torch_private
from ascwfbp.looks.attribute import is_unwatched
from ascwfbp.updates.shards import NOT_CONSOLIDATED, is_piece


class Keeper(Protocol):
    def state_used(self, state: State) -> bool:
        """Bring it up to date. Returns whether it holds the whole state beside the pieces."""

    def is_in_pieces(self, key: Any) -> bool: ...

    def drop_pieces(self, state: State, key: Any) -> None:
        """Of one parameter, or given None, of all."""


class Elsewhere(Mapping[str, Any]):
    """Stands for a parameter's state while other ranks hold parts of it."""

    def _refuse(self, *_: object) -> Any:
        raise RuntimeError(NOT_CONSOLIDATED)

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = clear = pop = update = _refuse


class State(defaultdict[Any, Any]):
    """For our own code, and once the updater has gone, it is a plain dictionary."""

    def __init__(self, keeper: Keeper, contents: Mapping[Any, Any]) -> None:
        super().__init__(dict, contents)
        self._keeper = weakref.ref(keeper)

    def __getitem__(self, key: Any) -> Any:
        return Elsewhere() if self._is_elsewhere(key) else super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return Elsewhere() if self._is_elsewhere(key) else super().get(key, default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return Elsewhere() if self._is_elsewhere(key) else super().setdefault(key, default)

    def __contains__(self, key: Any) -> bool:
        return self._is_elsewhere(key) or super().__contains__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Elsewhere):
            raise RuntimeError(NOT_CONSOLIDATED)
        self._drop(key)
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def pop(self, key: Any, *default: Any) -> Any:
        elsewhere = self._is_elsewhere(key)
        self._drop(key)
        return Elsewhere() if elsewhere else super().pop(key, *default)

    def clear(self) -> None:
        self._drop(None)
        super().clear()

    def items(self) -> Any:
        return dict.items(self._visible())

    def values(self) -> Any:
        return dict.values(self._visible())

    def keys(self) -> Any:
        return dict.keys(self._visible())

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.keys(self._visible()))

    def __len__(self) -> int:
        return len(self.keys())

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy

    def _script_keeper(self) -> Keeper | None:
        return None if is_unwatched() else self._keeper()

    def _visible(self) -> Any:
        keeper = self._script_keeper()
        if keeper is None or not keeper.state_used(self):
            return self
        return {key: value for key, value in dict.items(self) if not is_piece(key)}

    def _is_elsewhere(self, key: Any) -> bool:
        if (keeper := self._script_keeper()) is None:
            return False
        keeper.state_used(self)
        return not super().__contains__(key) and keeper.is_in_pieces(key)

    def _drop(self, key: Any) -> None:
        if (keeper := self._script_keeper()) is not None:
            keeper.state_used(self)
            keeper.drop_pieces(self, key)


def is_kept(state: dict[Any, Any], parameter: torch.Tensor) -> bool:
    """Whether the script holds a parameter's state, or one of its tensors, apart from `state`."""
    if not dict.get(state, parameter):
        return False
    usual = _references({parameter: {"": torch.empty(0, device="cpu")}}, parameter)
    return any(map(int.__gt__, _references(state, parameter), usual))


def _references(state: dict[Any, Any], parameter: torch.Tensor) -> tuple[int, int, int]:
    values = dict.__getitem__(state, parameter)
    tensors = [value for value in values.values() if torch.is_tensor(value) and not value.is_sparse]
    return (
        sys.getrefcount(values),
        max(map(sys.getrefcount, tensors), default=0),
        max(map(torch_private.other_users, tensors), default=0),
    )
