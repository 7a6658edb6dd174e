"""One schedule of a program, ready to run on this rank."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ascwfbp.base.errors import MismatchError, name_ranks
from ascwfbp.program.collectives import routes
from ascwfbp.program.connection import Connection
from ascwfbp.program.layouts import ProgramError, Replicated, box_of, shape_of
from ascwfbp.program.lowering import Lowering
from ascwfbp.program.nodes import COLLECTIVES, Graph, Node
from ascwfbp.program.printing import show

FIX = (
    "Every rank must call its programs in one order, pass the same values for each Replicated "
    "input, and take the same loss from each Replicated output. Declare an input that differs "
    "between the ranks as Local or Sliced."
)


class Executable:
    """Building one is a collective. `function(seed, *sources)` trusts what it is given."""

    def __init__(self, graph: Graph, connection: Connection, kernels: bool) -> None:
        self.graph, self.connection = graph, connection
        agree_on(graph, connection)
        self._groups = _groups(graph, connection.size)  # In one order, or two ranks could cross.
        links = {
            ranks: connection.link(ranks) for ranks in self._groups if connection.rank in ranks
        }
        lowered = Lowering(
            graph, connection.rank, connection.size, connection.device, connection.link
        )
        self.function, self._kernels = lowered.function, lowered.kernels
        self.sources = [node for node in graph.sources if self.shape_here(node) is not None]
        self.compiled = kernels and self._compile()
        self._name = f"number {next(connection.numbers)}, on {[n.name for n in graph.sources]},"
        self._everyone = everyone = tuple(range(connection.size))
        self._checks = [
            (link.lockstep, ranks, [n for n in self.sources if (n.ranks or everyone) == ranks])
            for ranks, link in links.items()
            if link.lockstep is not None
        ]

    def call(
        self, seed: int, tensors: Mapping[str, torch.Tensor], loaded: Mapping[str, int], prefix: str
    ) -> Any:
        """`function`, with each group's ranks comparing their calls.

        They compare the Replicated inputs whose names have the prefix, and the checksums of the
        states that they have `loaded`.
        """
        try:
            for lockstep, ranks, sources in self._checks:
                facts = {"the program": self._name, "its dropout's seed": str(seed)}
                copies = {}
                for node in sources:
                    if node.kind == "state":
                        facts[f"the loaded state {node.name}"] = str(loaded.get(node.name))
                    elif node.layout == Replicated and node.name.startswith(prefix):
                        copies[_in_words(node.name)] = tensors[node.name]
                within = "" if ranks == self._everyone else f"They count within {list(ranks)}. "
                lockstep.begin(facts, copies, within + FIX)
            if self.graph.updates:
                self._settle()
            results = self.function(seed, *(tensors[node.name] for node in self.sources))
            self._settle()
        except MismatchError as error:
            if self._groups != [self._everyone] and self.connection.lanes:  # Not all have seen it.
                self.connection.lanes.close(f"raised MismatchError: {error}")
            raise
        return results

    def shape_here(self, node: Node) -> tuple[int, ...] | None:
        members, rank = node.ranks or range(self.connection.size), self.connection.rank
        if rank not in members:
            return None
        return shape_of(box_of(node.shape, node.layout, members.index(rank), len(members)))

    def _settle(self) -> None:
        for lockstep, _, _ in self._checks:
            lockstep.settle()

    def _compile(self) -> bool:
        """All ranks or none, since a kernel rounds otherwise and Replicated values would part."""
        failure = ""
        try:
            for kernel in self._kernels:
                kernel.compile()
        except Exception as error:  # Inductor raises whatever its compiler or its passes do.
            failure = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
        failures = self.connection.gather(failure, "Compiling a program")
        if failed := [rank for rank, reason in enumerate(failures) if reason]:
            for kernel in self._kernels:
                kernel.uncompile()
            warnings.warn(
                f"Inductor could not build a kernel on {name_ranks(failed)}, so fused stages run "
                f"operator by operator on every rank. {failures[failed[0]]}",
                stacklevel=2,
            )
        return not failed


def agree_on(graph: Graph, connection: Connection) -> None:
    lines = enumerate(show(graph).splitlines(), start=1)
    connection.require_same({f"line {n:04}": repr(" ".join(line.split())) for n, line in lines})
    last = max(rank for node in graph.nodes for rank in node.ranks or [0])
    if last >= connection.size:
        raise ProgramError(
            f"The program uses rank {last}, but the job has {connection.size} rank(s). "
            "Launch more, or choose the groups from ascwfbp.size()."
        )


def _in_words(name: str) -> str:
    number = name.removeprefix("grad ")
    return f"the input {name}" if number == name else f"the gradient of output {number}"


def _groups(graph: Graph, size: int) -> list[tuple[int, ...]]:
    """The ranks that exchange values, or that must hold the same ones."""
    groups: set[tuple[int, ...]] = set()
    for node in graph.nodes:
        if node.kind == "send":
            groups.update(tuple(sorted(set(route))) for route in routes(node))
        elif node.kind in (*COLLECTIVES, "state") or (node.kind, node.layout) == (
            "input",
            Replicated,
        ):
            groups.add(node.ranks or tuple(range(size)))
    return sorted(groups)
