"""What a user holds while writing a program: a stand-in that torch's functions accept."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ascwfbp.program import operators
from ascwfbp.program.functions import OTHERS, POINTWISE
from ascwfbp.program.layouts import Layout, Local, ProgramError, Replicated, Sliced
from ascwfbp.program.nodes import Node

Value = Any
"""A `Tensor` in public signatures. torch's annotations would reject it, and mistype the results."""

CONSTANTS = (bool, int, float, str, torch.dtype, type(None))
FIXES: dict[Layout, str] = {Local: "all_reduce", Replicated: "a value of its own layout"}
CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def _binary(function: Callable[..., Any], flipped: bool = False) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Tensor:
        pair = (other, self) if flipped else (self, other)
        return _build(function.__name__, functools.partial(operators.pointwise, function), pair)

    return method


def _in_place(name: str) -> Callable[..., Any]:
    return lambda self, other: _apply(name, self, other)


class Tensor:
    """A whole tensor's shape, dtype and layout. An in-place method moves it to the new value."""

    def __init__(self, node: Node) -> None:
        self.node = node

    shape = property(lambda self: torch.Size(self.node.shape))
    dtype = property(lambda self: self.node.dtype)
    layout = property(lambda self: self.node.layout)
    ranks = property(lambda self: self.node.ranks)
    T = mT = property(lambda self: _apply("t", self))

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __and__, __or__ = _binary(operator.and_), _binary(operator.or_)
    __iadd__, __isub__ = _in_place("add_"), _in_place("sub_")
    __imul__, __itruediv__ = _in_place("mul_"), _in_place("div_")
    __ipow__ = _in_place("pow_")
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return _apply("neg", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return _apply("matmul", self, other)

    def __bool__(self) -> bool:
        raise ProgramError("A program's tensor has no value until it runs. Use torch.where.")

    def __repr__(self) -> str:
        return f"<{self.node.name}: {self.node.describe()}>"

    def where(self, condition: Tensor, other: Any) -> Tensor:
        return _apply("where", condition, self, other)

    def copy_(self, other: Tensor) -> Tensor:
        make = functools.partial(operators.pointwise, operators.assign)
        return self._become(_build("copy_", make, (self, Tensor(node_of(other)))).node)

    def __getitem__(self, index: object) -> Tensor:
        raise ProgramError(_unknown("indexing"))

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        if name in CASTS:
            return functools.partial(_apply, "to", self, CASTS[name])
        if name.removesuffix("_") not in POINTWISE.keys() | OTHERS.keys():
            raise AttributeError(_unknown(name))
        return functools.partial(_apply, name, self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Tensor:
        return _apply(func.__name__, *args, **kwargs or {})

    def _become(self, new: Node) -> Tensor:
        old = self.node
        if old.kind == "view":
            raise ProgramError("A transpose cannot be updated in place. Update the tensor itself.")
        fits = new.shape == old.shape and torch.can_cast(new.dtype, old.dtype)
        if not fits or new.layout != old.layout:
            fix = FIXES.get(new.layout, "all_gather")
            raise ProgramError(
                f"An in-place update would turn {old.describe()} into {new.describe()}. "
                f"Use {fix if fits else 'a value of that shape and dtype'} first."
            )
        self.node = operators.cast(new, old.dtype)
        return self


def _apply(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    in_place, name = kwargs.pop("inplace", False) or name.endswith("_"), name.removesuffix("_")
    kwargs = {key: v for key, v in kwargs.items() if v is not None and key != "_stacklevel"}
    if name in POINTWISE:
        if "out" in kwargs or any(isinstance(kwargs.get(k), Tensor) for k in ("alpha", "value")):
            raise ProgramError(f"{name} takes no tensor as out, alpha or value. Write it out.")

        def make(*args: Any, **kwargs: Any) -> Node:
            return operators.pointwise(POINTWISE[name], *args, name=name, kwargs=kwargs)

        result = _build(name, make, args, kwargs)
    elif name in OTHERS:
        _check_arguments(name, args, kwargs)
        result = _build(name, OTHERS[name], args, kwargs)
    else:
        raise ProgramError(_unknown(name))
    return args[0]._become(result.node) if in_place else result


def _check_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    signature = inspect.signature(OTHERS[name])
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise ProgramError(f"A program's {name} takes only {takes}: {error}.") from None
    for key, value in given.items():
        if value is not None and signature.parameters[key].annotation.startswith("Node"):
            node_of(value)


def _build(
    name: str, make: Callable[..., Node], args: Sequence[Any], kwargs: Mapping[str, Any] = {}
) -> Tensor:
    given = [*args, *kwargs.values()]
    nodes = [value.node for value in given if isinstance(value, Tensor)]
    for value in given:
        dims = isinstance(value, Sequence) and all(isinstance(one, int) for one in value)
        if not dims and not isinstance(value, (Tensor, *CONSTANTS)):
            node_of(value)
    if any(n.layout == Local for n in nodes) and any(isinstance(n.layout, Sliced) for n in nodes):
        reason = (
            "a Local tensor has no slices. Use reduce_scatter on it, or all_gather on the other"
        )
        raise operators.refusal(name, nodes, reason)

    def open_up(value: Any) -> Any:
        return value.node if isinstance(value, Tensor) else value

    node = make(*map(open_up, args), **{key: open_up(value) for key, value in kwargs.items()})
    # Where torch returns the very tensor, as a needless cast does, an update must reach it.
    return next((v for v in given if isinstance(v, Tensor) and v.node is node), Tensor(node))


def _unknown(name: str) -> str:
    known = ", ".join(sorted([*POINTWISE, *OTHERS]))
    return f"A program has no operator {name!r}. Compute it outside, or use these: {known}."


def node_of(value: Any) -> Node:
    if not isinstance(value, Tensor):
        raise ProgramError(
            f"A {type(value).__module__}.{type(value).__name__} cannot be part of a program. "
            "Declare it with input(), and pass it when the program runs."
        )
    return value.node
