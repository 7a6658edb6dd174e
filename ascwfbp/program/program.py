"""A program: its outputs and updates, and the schedule applied so far."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.engine.config import DEFAULT_TIMEOUT
from ascwfbp.program import operators, schedules, tuner
from ascwfbp.program.connection import connect
from ascwfbp.program.executable import Executable
from ascwfbp.program.layouts import Local, ProgramError
from ascwfbp.program.nodes import SOURCES, Graph, Node
from ascwfbp.program.printing import show
from ascwfbp.program.runner import Runner
from ascwfbp.program.tensor import Value, node_of

MOST_NODES = 2000
_built = itertools.count()


class Program:
    """The outputs, and the in-place updates made so far to the inputs that they depend on.

    Each transformation returns a new program with the same meaning. It applies to the given values
    of the original program, or with none to every place where it can.
    """

    def __init__(self, *outputs: Value) -> None:
        if not outputs:
            raise ProgramError("A program needs an output. Give its results, or what it updates.")
        self._plain = self._graph = _capture(outputs)
        self._steps: schedules.Steps = ()
        self._seed = (torch.initial_seed() << 96) + (next(_built) << 64)

    def split(self, *values: Value, dim: int | None = None) -> Program:
        """Turn all-reduces into a reduce-scatter along `dim` and an all-gather."""
        return self._then("split", schedules.split, values, dim)

    def reorder(self, *values: Value) -> Program:
        """Move all-gathers behind the operators and sends that follow, which then run on slices."""
        return self._then("reorder", schedules.reorder, values)

    def fuse(self, *values: Value) -> Program:
        """Make one kernel of each connected run of pointwise operators, dropouts and norms."""
        return self._then("fuse", schedules.fuse, values)

    def overlap(self, *values: Value, chunks: int = 4) -> Program:
        """Run collectives and the work around them in chunks, which travel while others compute."""
        return self._then(f"overlap {chunks}", schedules.overlap, values, chunks)

    def compile(
        self,
        *,
        device: torch.device | str = "cpu",
        kernels: bool = True,
        transport: str | None = None,
        interface: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Runner:
        """A collective: make this schedule ready to run."""
        connection, name = connect(device, transport, interface, timeout), self._steps
        connection.require_same({"kernels": str(kernels)})

        def build(graph: Graph) -> tuner.Choice:
            executable = Executable(graph, connection, kernels)
            return tuner.Choice(executable, schedules.name_of(name), {})

        return Runner(self._graph, build, self._seed)

    def tune(
        self,
        *,
        again: bool = False,
        device: torch.device | str = "cpu",
        kernels: bool = True,
        transport: str | None = None,
        interface: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Runner:
        """A collective: find the fastest schedule of the program as it was first written."""
        connection = connect(device, transport, interface, timeout)
        return Runner(self._plain, lambda g: tuner.tune(g, connection, kernels, again), self._seed)

    def __repr__(self) -> str:
        return show(self._graph)

    def _then(
        self, step: str, transform: Callable[..., Graph], values: tuple[Value, ...], *options: Any
    ) -> Program:
        result = copy.copy(self)
        result._graph = transform(self._graph, list(map(node_of, values)), *options)
        result._steps = (*self._steps, step)
        return result


def _capture(outputs: tuple[Value, ...]) -> Graph:
    graph = Graph(tuple(map(node_of, outputs)))
    while True:  # An update may read inputs that no output does, and those may be updated too.
        updates = {old: old.origin.node for old in graph.sources if old.origin.node is not old}
        if len(updates) == len(graph.updates):
            break
        graph = Graph(graph.outputs, updates)
    if len(graph.nodes) > MOST_NODES:
        raise ProgramError(
            f"The program has {len(graph.nodes)} values, and the limit is {MOST_NODES}. "
            "Write a program for each layer, or put many parameters in one flat tensor."
        )
    if repeated := [name for name, n in Counter(s.name for s in graph.sources).items() if n > 1]:
        raise ProgramError(f"Two inputs are named {repeated[0]!r}. Give each a name of its own.")
    declared = [source.name for source in graph.sources if source.requires_grad]
    if declared and (updates or any(source.kind == "state" for source in graph.sources)):
        raise ProgramError(
            f"{declared[0]} has requires_grad, but a program with updates or state has no "
            "backward. Write the update as a second program."
        )
    sites = itertools.count()

    def tidy(old: Node, new: Node) -> Node:
        if new.kind == "dropout":
            return replace(new, site=(next(sites), new.layout == Local))
        if new.call.function is operators.assign:
            value = new.operands[1]
            alike = (value.shape, value.dtype, value.layout) == (new.shape, new.dtype, new.layout)
            if alike and value.kind not in (*SOURCES, "view"):
                return value
        return new

    return graph.rewrite(tidy)
