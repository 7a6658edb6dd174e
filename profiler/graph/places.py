"""The places where Python keeps a value: attributes, items, variables and generators' states."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import pickle
import random
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch

from ascwfbp.profiler.graph import torch_private

MISSING = object()
KEPT_BYTES = 64 << 10
PLAIN_TABLES = (dict, OrderedDict, types.MappingProxyType)
SCALARS = (type(None), int, float, complex, str, bytes, range, np.generic, torch.device)


class Place:
    """Values by key, and what they were `before`. Only the `keys` matter, if there are any."""

    def __init__(
        self,
        label: str,
        read: Callable[[], dict[Any, Any]],
        put: Callable[[Any, Any], object],
        keys: Container[Any] | None = None,
        table: Any = None,
    ) -> None:
        self.label, self.read, self.put, self.keys = label, read, put, keys
        self.table: Any = table if type(table) in PLAIN_TABLES else None
        self.note(None)

    def note(self, keys: Container[Any] | None) -> None:
        now = self.read()
        self._present = set(dict.keys(now))
        self.before = {k: value for k, value in dict.items(now) if keys is None or k in keys}

    def changes(self, keys: Container[Any] | None) -> dict[Any, Any]:
        now, before = self.read(), self.before
        values = map(functools.partial(dict.get, now), before)
        if dict.keys(now) == self._present and all(map(operator.is_, values, before.values())):
            return {}
        pairs = (dict.fromkeys(before, MISSING) | dict(dict.items(now))).items()
        return {
            key: value
            for key, value in pairs
            if (keys is None or key in keys) and not same(value, before.get(key, MISSING))
        }


class TensorPlace(Place):
    """Export changes a tensor that is no buffer for real, and also puts that change in its graph.

    A large tensor's values are not kept, so only a count of its writes is.
    """

    def __init__(self, label: str, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        super().__init__(label, self._read, self._put)

    def _read(self) -> dict[str, Any]:
        x = self._tensor
        with torch_private.untraced():
            if x.layout != torch.strided or x.is_meta or x.nbytes > KEPT_BYTES:
                return {"": torch_private.version(x)}
            flat = x.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
            return {"": (x.data_ptr(), flat.view(torch.uint8).numpy().tobytes())}

    def _put(self, key: str, old: Any) -> None:
        if isinstance(old, int):
            raise ValueError(f"{self.label} changes in place. Register it as a buffer.")
        x = self._tensor
        with torch_private.untraced():
            x.detach().copy_(torch.frombuffer(bytearray(old[1]), dtype=x.dtype).view(x.shape))


class Glance:
    """Checks all the places that are plain tables at once, with no loop in Python."""

    def __init__(self, places: list[Place]) -> None:
        self.others = [place for place in places if place.table is None]
        plain = [place for place in places if place.table is not None]
        self._present = [set(place.table) for place in plain]
        self._live = [place.table.keys() for place in plain]
        self._tables = [place.table for place in plain for _ in place.before]
        self._keys = [key for place in plain for key in place.before]
        self._values = list(self._read())

    def finds_no_change(self) -> bool:
        return self._live == self._present and all(map(operator.is_, self._read(), self._values))

    def _read(self) -> Iterator[Any]:
        return map(operator.getitem, self._tables, self._keys)


def same(a: Any, b: Any, tensors: Callable[[Any, Any], bool] = operator.is_) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and (
            all(map(operator.is_, a, b)) or all(map(functools.partial(same, tensors=tensors), a, b))
        )
    if type(a) is dict:
        return same(list(a.items()), list(b.items()), tensors)
    if isinstance(a, torch.Tensor):
        return tensors(a, b)
    return isinstance(a, SCALARS) and bool(a == b)


def items_of(label: str, table: dict[Any, Any], keys: Container[Any] | None = None) -> Place:
    def put(key: Any, value: Any) -> None:
        if value is MISSING:
            table.pop(key, None)
        else:
            table[key] = value

    return Place(label, lambda: table, put, keys, table)


def attributes_of(label: str, owner: Any, keys: Container[Any]) -> list[Place]:
    """Its own, without those of its class."""

    def put(key: str, value: Any) -> None:
        base: Any = type if isinstance(owner, type) else object
        if value is MISSING:
            base.__delattr__(owner, key)
        else:
            base.__setattr__(owner, key, value)

    if isinstance(owner, type):
        return [Place(label, vars(owner).copy, put, keys, vars(owner))]
    places = []
    with contextlib.suppress(AttributeError):
        places.append(items_of(label, object.__getattribute__(owner, "__dict__"), keys))
    if slots := _slots(type(owner)):  # type: ignore[arg-type]
        places.append(
            Place(label, lambda: {n: getattr(owner, n, MISSING) for n in slots}, put, keys)
        )
    return places


def contents_of(label: str, value: Any) -> Place | None:
    """For what changes as a whole. A generator matters only to the code that draws from it."""

    def whole(read: Callable[[], Any], put: Callable[[Any], object], keys: Any = None) -> Place:
        return Place(label, lambda: {"": read()}, lambda _, new: put(new), keys)

    kind = type(value)
    if issubclass(kind, list | deque | set):
        fill = value.update if issubclass(kind, set) else value.extend
        return whole(lambda: tuple(value), lambda new: (value.clear(), fill(new)))
    if issubclass(kind, types.CellType):
        put = functools.partial(setattr, value, "cell_contents")
        return whole(lambda: in_cell(value), put)
    if issubclass(kind, np.ndarray):
        return whole(value.dumps, lambda new: np.copyto(value, pickle.loads(new)))
    if kind is torch.Tensor:
        return TensorPlace(label, value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return whole(value.getstate, value.setstate, ())
    if issubclass(kind, np.random.RandomState):
        return whole(
            lambda: pickle.dumps(value.get_state()),
            lambda new: value.set_state(pickle.loads(new)),
            (),
        )
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return whole(
            lambda: pickle.dumps(bits.state),
            lambda new: setattr(bits, "state", pickle.loads(new)),
            (),
        )
    return None


def in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.cache
def _slots(kind: type) -> list[str]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [n for table in tables for n, v in table.items() if inspect.ismemberdescriptor(v)]
