"""One schedule of a program, ready to run on this rank."""

from __future__ import annotations

import warnings

from ascwfbp.errors import name_ranks
from ascwfbp.program.collectives import routes
from ascwfbp.program.connection import Connection
from ascwfbp.program.layouts import ProgramError, box_of, shape_of
from ascwfbp.program.lowering import Lowering
from ascwfbp.program.nodes import COLLECTIVES, Graph, Node
from ascwfbp.program.printing import show


class Executable:
    """Building one is a collective. `function(seed, *sources)` trusts what it is given."""

    def __init__(self, graph: Graph, connection: Connection, kernels: bool) -> None:
        self.graph, self.connection = graph, connection
        agree_on(graph, connection)
        for ranks in _groups(graph, connection.size):  # In one order, or two ranks could cross.
            if connection.rank in ranks:
                connection.link(ranks)
        lowered = Lowering(
            graph, connection.rank, connection.size, connection.device, connection.link
        )
        self.function, self._kernels = lowered.function, lowered.kernels
        self.sources = [node for node in graph.sources if self.shape_here(node) is not None]
        self.compiled = kernels and self._compile()

    def shape_here(self, node: Node) -> tuple[int, ...] | None:
        members, rank = node.ranks or range(self.connection.size), self.connection.rank
        if rank not in members:
            return None
        return shape_of(box_of(node.shape, node.layout, members.index(rank), len(members)))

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


def _groups(graph: Graph, size: int) -> list[tuple[int, ...]]:
    groups: set[tuple[int, ...]] = set()
    for node in graph.nodes:
        if node.kind == "send":
            groups.update(tuple(sorted(set(route))) for route in routes(node))
        elif node.kind in COLLECTIVES:
            groups.add(node.ranks or tuple(range(size)))
    return sorted(groups)
