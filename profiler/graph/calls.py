"""Straight-line code: the exported graph, in a form that is easy to rewrite."""

from __future__ import annotations

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ascwfbp.profiler.graph import torch_private
from ascwfbp.profiler.graph.inputs import PLAIN
from ascwfbp.profiler.walks import leaves_in

SHAPED_BY_ANOTHER = "type_as view_as expand_as reshape_as"


@dataclass(frozen=True)
class Ref:
    """An argument that is a tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class LocalShape:
    """An argument that is the shape of this rank's part of the result."""


@dataclass(frozen=True)
class PartOf:
    """An argument that says which part of a loop this rank runs: (its number, how many)."""

    loop: str


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref, ...]
    module: str
    returns_list: bool = False
    is_view: bool = False  # Whether the results share the first input's memory.
    in_place: Callable[..., Any] | None = None  # What the model called, if it reused that memory.
    no_grad: bool = False
    autocast: tuple[Any, ...] = ()  # The arguments of the model's own `torch.autocast`, if any.
    key: tuple[str, str, int] = ("", "", 0)  # Finds the same call in a capture of other shapes.
    on_rows: bool = False  # Whether each micro-batch runs a part of it, and not all of it again.
    within: tuple[str, ...] = ()  # The modules whose calls it is inside, outermost first.

    @property
    def operator(self) -> str:
        """Such as "linear", for every overload."""
        return self.function.__name__.partition(".")[0]

    @property
    def tags(self) -> list[torch.Tag]:
        return getattr(self.function, "tags", [])

    @property
    def inputs(self) -> list[Ref]:
        return leaves_in((self.args, self.kwargs), Ref)

    @property
    def read(self) -> list[Ref]:
        """The inputs whose values matter, and not only their shapes and types."""
        if self.operator.startswith("new_") or self.operator.endswith("_like"):
            return self.inputs[1:]
        return self.inputs[:1] if self.operator in SHAPED_BY_ANOTHER.split() else self.inputs

    @property
    def is_random(self) -> bool:
        if self["train"] is False or self["dropout_p"] == 0:
            return False
        if self.operator.endswith("dropout") and self["p"] == 0:
            return False
        return torch.Tag.nondeterministic_seeded in self.tags

    @property
    def changed(self) -> list[Ref]:
        """The inputs that it changes in place."""
        written = [
            self[argument.name]
            for argument in torch_private.schema_arguments(self.function)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        return leaves_in(written, Ref)

    @property
    def updated(self) -> list[Ref]:
        """`changed`, and the running statistics of a norm, which its schema does not mark."""
        if self.operator == "track":
            return self.inputs[1:]
        if self.operator == "instance_norm":
            return leaves_in([self["running_mean"], self["running_var"]], Ref)
        return self.changed

    def in_its_modes(self) -> Callable[..., Any]:
        if not (self.no_grad or self.autocast):
            return self.function

        def within(*args: Any, **kwargs: Any) -> Any:
            with (
                torch.no_grad() if self.no_grad else contextlib.nullcontext(),
                torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext(),
            ):
                return self.function(*args, **kwargs)

        return within

    def reading(self, others: dict[Ref, Ref]) -> Call:
        """The call, with some of its inputs replaced."""
        if others.keys().isdisjoint(self.inputs):
            return self
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda v: others.get(v, v) if isinstance(v, Ref) else v
        )
        return replace(self, args=args, kwargs=kwargs)

    def __getitem__(self, name: str) -> Any:
        """An argument of one of torch's operators, or its default. None if there is no such."""
        for position, argument in enumerate(torch_private.schema_arguments(self.function)):
            if argument.name == name:
                if position < len(self.args):
                    return self.args[position]
                return self.kwargs.get(name, argument.default_value)
        return None


@dataclass
class Code:
    inputs: list[Ref] = field(default_factory=list)
    state: list[Ref] = field(default_factory=list)  # Parameters and buffers, by their own names.
    constants: dict[Ref, torch.Tensor] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)

    def uses(self) -> Counter[Ref]:
        return Counter([*(ref for call in self.calls for ref in call.inputs), *self.outputs])

    def digest(self) -> str:
        """Of what it computes, whatever its values are named."""
        numbers = {ref: at for at, ref in enumerate([*self.state, *self.inputs])}

        def text(leaf: Any) -> str:
            if isinstance(leaf, Ref):
                return f"{numbers.setdefault(leaf, len(numbers))} {leaf.shape} {leaf.dtype}"
            if isinstance(leaf, torch.device):
                return leaf.type
            return repr(leaf) if isinstance(leaf, PLAIN) else type(leaf).__name__

        calls = [
            (c.function.__name__, c.args, c.kwargs, c.outputs, c.no_grad, c.autocast)
            for c in self.calls
        ]
        whole: Any = calls, self.outputs
        return hashlib.sha256(repr(map_aggregate(whole, text)).encode()).hexdigest()[:8]

    def drop_unused(self) -> None:
        needed, kept = set(self.outputs), []
        for call in reversed(self.calls):
            if call.changed or not call.outputs or not needed.isdisjoint(call.outputs):
                needed.update(call.inputs)
                kept.append(call)
        self.calls = kept[::-1]
