"""The graph that all ranks share: immutable nodes on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ascwfbp.program.layouts import Layout

SOURCES = ("input", "state")
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "send")
FUSIBLE = ("pointwise", "dropout", "rowwise", "sum")
Labels = tuple[int | None, ...]


@dataclass(frozen=True)
class Slot:
    """Stands for an operand among a call's arguments."""

    index: int


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...] = (Slot(0),)
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def bind(self, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def fill(value: Any) -> Any:
            return operands[value.index] if isinstance(value, Slot) else value

        return tuple(map(fill, self.args)), {key: fill(v) for key, v in self.kwargs.items()}

    def __call__(self, *operands: Any) -> Any:
        args, kwargs = self.bind(operands)
        return self.function(*args, **kwargs)


def same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value. Its kind is among the three lists above, or is "matmul" or "view".

    `labels` gives each dimension of each operand the result's dimension that it becomes, a
    negative number if it is summed away, or None if it is broadcast. Slicing and chunking both
    follow these labels, so neither needs a rule for each operator.
    """

    kind: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    ranks: tuple[int, ...] | None  # None is every rank.
    operands: tuple[Node, ...] = ()
    labels: tuple[Labels, ...] = ()
    call: Call = Call(same)
    cut: int | None = None  # The label along which the ranks share the work.
    whole: frozenset[int] = frozenset()  # Labels that cannot be cut, such as a softmax's.
    requires_grad: bool = False
    site: tuple[int, bool] = (0, False)  # A dropout's number, and whether ranks differ in mask.
    origin: Any = field(default_factory=object)  # Survives rewrites. A source's is its handle.
    fused: bool = False
    chunks: int = 1

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        where = f" on ranks {list(self.ranks)}" if self.ranks else ""
        return f"{dtype}{list(self.shape)} {self.layout}{where}"

    def dim_under(self, index: int, label: int | None) -> int | None:
        """The dimension of an operand that carries a label."""
        labels = self.labels[index]
        return labels.index(label) if label is not None and label in labels else None


def in_order(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, each after its operands, and alike on all ranks."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        operands = () if stack[-1] in stop else stack[-1].operands
        if missing := [operand for operand in operands if operand not in done]:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)


@dataclass(frozen=True, eq=False)
class Graph:
    """A call returns `outputs`, and leaves in each source of `updates` its new value."""

    outputs: tuple[Node, ...]
    updates: Mapping[Node, Node] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order([*self.outputs, *self.updates.values(), *self.updates])

    @cached_property
    def sources(self) -> list[Node]:
        return sorted((n for n in self.nodes if n.kind in SOURCES), key=lambda node: node.name)

    @cached_property
    def kept(self) -> frozenset[Node]:
        return frozenset([*self.outputs, *self.updates.values()])

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    def rewrite(self, change: Callable[[Node, Node], Node]) -> Graph:
        """`change(old, new)` gets each node, and a copy of it on the rewritten operands."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(
                node, replace(node, operands=tuple(map(new.__getitem__, node.operands)))
            )
        updates = {new[source]: new[value] for source, value in self.updates.items()}
        return Graph(tuple(new[node] for node in self.outputs), updates)
