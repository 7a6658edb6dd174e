"""`optimizer.state` under a split update, which tells the updater before the script uses it."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import is_unwatched
from ascwfbp.updates.shards import NOT_CONSOLIDATED, Elsewhere, is_piece


class Keeper(Protocol):
    def state_used(self, state: State) -> bool:
        """Bring it up to date. Returns whether it holds the whole state beside the pieces."""

    def in_pieces(self) -> Collection[torch.Tensor]: ...

    def drop_pieces(self, state: State, key: Any) -> None:
        """Of one parameter, or given None, of all."""


class State(defaultdict[Any, Any]):
    """For our own code, and once the updater has gone, it is a plain dictionary."""

    def __init__(self, keeper: Keeper, contents: Mapping[Any, Any]) -> None:
        super().__init__(dict, contents)
        self._keeper = weakref.ref(keeper)
        self._asked_for: set[int] = set()
        self._left: dict[Any, Any] = {}  # State that has been cut up, but that the script holds.
        self._marks: dict[Any, object] = {}

    @contextlib.contextmanager
    def cutting_up(self) -> Iterator[None]:
        whole = {key: values for key, values in dict.items(self) if id(key) in self._asked_for}
        self._asked_for.clear()
        yield
        for key in whole:
            if not super().__contains__(key) and is_kept(whole, key):
                self._left[key], self._marks[key] = whole[key], _marks(whole[key])

    def refuse_lost_edits(self) -> None:
        edited = any(_marks(values) != self._marks[key] for key, values in self._left.items())
        for key in [key for key in self._left if edited or not is_kept(self._left, key)]:
            del self._left[key], self._marks[key]
        if edited:
            raise RuntimeError(
                "The script edited optimizer state that it kept from before an earlier step, which "
                "with shard=True is a copy. Call optimizer.consolidate_state_dict() on every "
                "rank before each edit, and take optimizer.state[parameter] anew."
            )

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
        return dict.items(self._by_parameter())

    def values(self) -> Any:
        return dict.values(self._visible())

    def keys(self) -> Any:
        return dict.keys(self._by_parameter())

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.keys(self._by_parameter()))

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

    def _by_parameter(self) -> Any:
        """A piece is no use as a key: the script would take it for one of its parameters."""
        visible, keeper = self._visible(), self._script_keeper()
        if keeper is None or not keeper.in_pieces():
            return visible
        whole = {key: value for key, value in dict.items(visible) if not is_piece(key)}
        return dict.fromkeys(keeper.in_pieces(), Elsewhere()) | whole

    def _is_elsewhere(self, key: Any) -> bool:
        if (keeper := self._script_keeper()) is None:
            return False
        keeper.state_used(self)
        self._asked_for.add(id(key))
        return not super().__contains__(key) and key in keeper.in_pieces()

    def _drop(self, key: Any) -> None:
        if (keeper := self._script_keeper()) is not None:
            keeper.state_used(self)
            keeper.drop_pieces(self, key)


def _marks(values: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    return {
        key: (id(value), torch_private.version(value) if torch.is_tensor(value) else 0)
        for key, value in values.items()
    }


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
