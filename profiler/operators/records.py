"""A graph's operators as plain data, and the regions that may be compiled from them. No torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ascwfbp.base import checks

FUSIBLE_KINDS = ("pointwise", "transcendental", "reduction", "copy", "fill", "index", "random")
LIBRARY_KINDS = ("matmul", "convolution", "attention", "other")
KINDS = ("view", *FUSIBLE_KINDS, *LIBRARY_KINDS)


@dataclass(frozen=True)
class Operand:
    """A tensor that an operator reads. `source` names an operator, or an input of the graph."""

    source: str
    shape: tuple[int, ...]
    bytes: int
    dense: bool = True  # Row-major, with no gaps and no repeats.

    def __post_init__(self) -> None:
        checks.text(self.source, "source")
        checks.instance(self.dense, bool, "dense")
        checks.store(self, shape=_shape(self.shape), bytes=checks.whole(self.bytes, "bytes"))


@dataclass(frozen=True)
class Operator:
    PARTS: ClassVar = {"reads": Operand}

    name: str
    target: str
    kind: str
    reads: tuple[Operand, ...]
    shape: tuple[int, ...]  # Of the largest result.
    bytes: int  # Of all the results.
    flops: int
    seconds: float  # Run alone, without compiling.
    measured: bool = True  # If not, `seconds` is a guess from the bytes and the flops.

    def __post_init__(self) -> None:
        checks.text(self.name, "name")
        checks.text(self.target, "target")
        if self.kind not in KINDS:
            raise ValueError(
                f"kind must be one of {', '.join(KINDS)}, not {checks.show(self.kind)}"
            )
        checks.store(
            self,
            reads=checks.instances(self.reads, Operand, "reads"),
            shape=_shape(self.shape),
            bytes=checks.whole(self.bytes, "bytes"),
            flops=checks.whole(self.flops, "flops", high=2**63 - 1),
            seconds=checks.amount(self.seconds, "seconds"),
        )

    @property
    def fusible(self) -> bool:
        """Whether Inductor writes a loop for it, which its neighbours can share."""
        return self.kind in FUSIBLE_KINDS


@dataclass(frozen=True)
class Machine:
    """The two yardsticks that let an estimator speak of a device that it was not trained on."""

    launch_seconds: float
    seconds_per_byte: float

    def __post_init__(self) -> None:
        for name in ("launch_seconds", "seconds_per_byte"):
            if checks.amount(getattr(self, name), name) == 0:
                raise ValueError(f"{name} must be above 0")


@dataclass(frozen=True, eq=False)
class OperatorGraph:
    """Each operator stands after those that it reads. Graphs compare by identity."""

    operators: tuple[Operator, ...]
    outputs: frozenset[str]
    machine: Machine

    @cached_property
    def positions(self) -> dict[str, int]:
        return {operator.name: position for position, operator in enumerate(self.operators)}

    @cached_property
    def readers(self) -> dict[str, frozenset[str]]:
        found: dict[str, set[str]] = {name: set() for name in self.positions}
        for operator in self.operators:
            for operand in operator.reads:
                found.setdefault(operand.source, set()).add(operator.name)
        return {name: frozenset(readers) for name, readers in found.items()}

    @cached_property
    def makers(self) -> dict[str, str]:
        """For each operator, itself, or if it is a view, the operator or input that it shows."""
        found: dict[str, str] = {}
        for operator in self.operators:
            shown = operator.reads[0].source if operator.kind == "view" and operator.reads else None
            found[operator.name] = operator.name if shown is None else found.get(shown, shown)
        return found

    def __getitem__(self, name: str) -> Operator:
        return self.operators[self.positions[name]]

    def region(self, names: Iterable[str], outputs: Iterable[str] | None = None) -> Region:
        """By default, what the graph returns or another operator reads leaves the region."""
        members = frozenset(names)
        if unknown := members.difference(self.positions):
            raise ValueError(f"the graph has no operator {checks.show(min(unknown))}")
        if outputs is None:
            outputs = (n for n in members if n in self.outputs or not self.readers[n] <= members)
        leaving = frozenset(outputs)
        if strangers := leaving - members:
            raise ValueError(f"the output {checks.show(min(strangers))} is not in the region")
        return Region(self, members, leaving)


@dataclass(frozen=True)
class Region:
    """Operators that compile together, and those of them whose results are needed afterwards."""

    graph: OperatorGraph
    members: frozenset[str]
    outputs: frozenset[str]


def _shape(shape: object) -> tuple[int, ...]:
    return tuple(checks.whole(size, "a size") for size in checks.sequence(shape, "shape"))
