"""Keeps a model's Python from telling a free length from a plain number.

Otherwise it could take a branch for which the trace notes no condition. A symbol answers to its
plain type, and its comparisons are decided at once. Its text, its hash and the plain type's methods
fix its value.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from ascwfbp.profiler.graph.lengths import SYMBOLIC

TRACERS = {"torch", "sympy", "ascwfbp"}
GO_BETWEENS = {*sys.stdlib_module_names, "numpy"}
COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
SPELLINGS = ("__repr__", "__str__", "__format__", "__hash__")


@contextlib.contextmanager
def as_plain_numbers() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, plain in SYMBOLIC.items():
            methods: dict[str, Any] = {}
            methods |= {name: _deciding(getattr(kind, name)) for name in COMPARISONS}
            methods |= {name: _fixing(getattr(kind, name), plain, name) for name in SPELLINGS}
            methods["__getattribute__"] = _answering(plain)
            stack.enter_context(mock.patch.multiple(kind, **methods))
        yield


def _deciding(compare: Callable[..., Any]) -> Callable[..., Any]:
    def method(symbol: Any, other: Any) -> Any:
        result = compare(symbol, other)
        return bool(result) if type(result) in SYMBOLIC and _model_asks() else result

    return method


def _fixing(spell: Callable[..., Any], plain: type, name: str) -> Callable[..., Any]:
    def method(symbol: Any, *args: Any) -> Any:
        return getattr(plain(symbol), name)(*args) if _model_asks() else spell(symbol, *args)

    return method


def _answering(plain: type) -> Callable[..., Any]:
    def method(symbol: Any, name: str) -> Any:
        if name == "__class__" and _model_asks():
            return plain
        if hasattr(plain, name) and not hasattr(type(symbol), name) and _model_asks():
            return getattr(plain(symbol), name)
        return object.__getattribute__(symbol, name)

    return method


def _model_asks() -> bool:
    frame: types.FrameType | None = sys._getframe(2)
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]):
        if package not in GO_BETWEENS:
            return package not in TRACERS
        frame = frame.f_back
    return False
