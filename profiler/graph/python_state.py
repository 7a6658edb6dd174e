"""Watches the Python values that a forward reads and writes, which its graph does not show.

The code that runs names what it may read. Those names lead from the model, and from that code's
global variables, to every place that matters. Each is noted before the code can change it.
"""

from __future__ import annotations

import argparse
import contextlib
import dis
import functools
import io
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ascwfbp.profiler.graph import places, torch_private
from ascwfbp.profiler.graph.places import SCALARS, Place

LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "ascwfbp"}
KNOW_SYMBOLS = ("transformers.", "peft.", "kernels.")  # Written for export with free lengths.
MEMO = type(functools.cache(id))
LEADS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
Write = tuple[Place, Any, Any]


class PythonState:
    """The forward's `writes` are taken back. `stored` has the traced tensors among them."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.writes: list[Write] = []
        self.stored: list[torch.Tensor] = []
        self.checkpoints = False
        self.asks_types = False  # With `type()`, from which no symbol can hide.
        self._memos: list[tuple[Any, int]] = []  # Functions that cache, and their misses.
        self._unrepeatable = ""
        self._iterator = ""
        self._places: list[Place] = []
        self._glance = places.Glance([])
        self._shared: set[Place] = set()  # Classes and Python's modules, where caches come and go.
        self._seen: dict[int, Any] = {}
        self._codes: set[types.CodeType] = set()
        self._names = {"forward", *torch_private.READ_BY_EVERY_CALL}
        self._behind: dict[str, list[tuple[str, Any]]] = defaultdict(list)  # Until a name is used.
        self._globals: dict[int, set[str]] = {}
        generators = {"random": random.random, "numpy.random": np.random.random}
        self._visit([*roots.items(), ("torch's hooks", torch_private.global_forward_hooks())])
        self._visit((name, getattr(draw, "__self__", None)) for name, draw in generators.items())

    def changed(self) -> str:
        """What the forward would now find otherwise than it did, if anything."""
        is_same = self._glance.finds_no_change()
        for place in self._glance.others if is_same else self._places:
            if place.keys != () and (changes := place.changes(place.keys)):
                return name_of(place, next(iter(changes)))
        if not is_same:
            self._glance = places.Glance(self._places)
        return self._unrepeatable

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def get(module: Any, name: str) -> Any:  # For names that are made as the code runs.
            if name not in self._names:
                self._learn([name])
            return object.__getattribute__(module, name)

        module: Any = torch.nn.Module
        tracer, module.__getattribute__ = sys.gettrace(), get
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)
            del module.__getattribute__
            self._take_back()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For torch's own work, which is twice as fast unwatched. From 3.12, pausing costs more."""
        if sys.version_info >= (3, 12):
            yield
            return
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def start_from_now(self) -> None:
        """Export has patched some places, and put them right. What is not read is let go."""
        self._behind.clear()
        for place in self._places:
            place.note(None if place.keys == () else place.keys)
        self._glance = places.Glance(self._places)

    def with_tensors(self, value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
        """A written value, with each traced tensor in it changed. New objects change in place."""
        met: set[int] = set()

        def walk(item: Any) -> Any:
            if torch_private.is_fake(item):
                return change(item)
            if isinstance(item, tuple):
                members = list(map(walk, item))
                return item if places.same(members, list(item)) else _tuple_like(item, members)
            if id(item) in self._seen or id(item) in met or isinstance(item, (*SCALARS, type)):
                return item
            met.add(id(item))
            if isinstance(item, list | deque):
                for at, member in enumerate(list(item)):
                    item[at] = walk(member)
            elif isinstance(item, dict):
                for key, member in list(item.items()):
                    item[key] = walk(member)
            elif not (callable(item) or isinstance(item, types.ModuleType)):
                walk(getattr(item, "__dict__", None))
            return item

        return walk(value)

    def _take_back(self) -> None:
        def note(tensor: torch.Tensor) -> torch.Tensor:
            self.stored.append(tensor)
            return tensor

        for place in self._places:
            for key, value in place.changes(place.keys if place in self._shared else None).items():
                place.put(key, place.before.get(key, places.MISSING))
                is_torchs = place.keys is self._names and key in torch_private.KEPT_BY_TORCH
                if not (is_torchs or isinstance(place, places.TensorPlace)):
                    self.writes.append((place, key, self.with_tensors(value, note)))
        for memo, misses in self._memos:
            if memo.cache_info().misses != misses:  # It may hold a traced tensor now.
                memo.cache_clear()
        self._names.update(key for _, key, _ in self.writes if isinstance(key, str))
        if "next" in self._names:
            self._unrepeatable = self._unrepeatable or self._iterator

    def _on_call(self, frame: types.FrameType, *_: object) -> None:
        if (code := frame.f_code) in self._codes:
            return
        if (home := _home(frame)) == "random":  # Also where a new generator gets its seed.
            # sympy, which works out free lengths, shuffles its rules with a generator of its own.
            if not _home(frame.f_back).startswith(("random", "sympy.")):
                self._unrepeatable = "a random draw"
            return
        self._codes.add(code)
        self.checkpoints |= home == "torch.utils.checkpoint"
        if _is_library(home):
            return
        self._learn([*code.co_names, *(text for text in code.co_consts if isinstance(text, str))])
        if not home.startswith("torch."):
            table = frame.f_globals
            if id(table) not in self._globals:
                keys = self._globals[id(table)] = set()
                self._places.append(place := places.items_of(home, table, keys))
                self._shared.add(place)
            self._globals[id(table)].update(names := _global_names(code))
            self.asks_types |= "type" in names and not home.startswith(KNOW_SYMBOLS)
            self._visit((f"{home}.{name}", table.get(name)) for name in names)

    def _learn(self, names: Iterable[str]) -> None:
        new = set(names) - self._names
        self._names |= new
        self._visit(pair for name in new for pair in self._behind.pop(name, ()))

    def _visit(self, labelled: Iterable[tuple[str, Any]]) -> None:
        waiting = deque(labelled)
        while waiting:
            label, value = waiting.popleft()
            if not issubclass(type(value), SCALARS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._open(label, value)

    def _open(self, label: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Notes a value's own places, and yields what it leads to."""
        kind = type(value)
        if kind is types.FunctionType and _is_library(str(value.__module__)):
            yield label, getattr(value, "__wrapped__", None)
        elif kind is MEMO:
            self._memos.append((value, value.cache_info().misses))
        elif kind in LEADS:
            yield from ((label, getattr(value, name)) for name in LEADS[kind])
        elif issubclass(kind, tuple):
            yield from ((label, item) for item in value)
        elif issubclass(kind, dict):
            self._places.append(place := places.items_of(label, value))
            yield from ((name_of(place, key), item) for key, item in place.before.items())
        elif contents := places.contents_of(label, value):
            self._places.append(contents)
            if contents.keys is None:
                yield label, contents.before[""]
            return
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self._iterator = label
        is_module, is_class = issubclass(kind, types.ModuleType), issubclass(kind, type)
        home = value.__name__ if is_module else (value if is_class else kind).__module__
        is_record = kind in (types.SimpleNamespace, argparse.Namespace)
        if (_is_library(str(home)) and not is_record) or issubclass(kind, torch.Tensor):
            return
        if (is_module or is_class) and str(home).startswith("torch."):
            return
        for place in places.attributes_of(label, value, self._names):
            self._places.append(place)
            if is_module or is_class:
                self._shared.add(place)
            for name, item in place.before.items():
                if name in torch_private.KEPT_BY_TORCH or issubclass(type(item), SCALARS):
                    continue
                pair = (label if name == "_modules" else name_of(place, name), item)
                if name in self._names:
                    yield pair
                else:
                    self._behind[name].append(pair)
        yield from ((base.__name__, base) for base in (value if is_class else kind).__mro__)


def name_of(place: Place, key: Any) -> str:
    return f"{place.label}.{key}" if isinstance(key, str) and key else place.label


def _home(frame: types.FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def _is_library(module: str) -> bool:
    """Whether its state is no part of a model's. That of torch's layers is."""
    return module.partition(".")[0] in LIBRARIES and not module.startswith("torch.nn.")


@functools.cache
def _global_names(code: types.CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname}


def _tuple_like(old: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    made: tuple[Any, ...] = getattr(type(old), "_make", type(old))(members)
    return made
