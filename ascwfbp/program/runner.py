"""What `compile` and `tune` return: checks a call's tensors, and keeps the state and the seed."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ascwfbp.program import collectives
from ascwfbp.program.dropout import Seeds
from ascwfbp.program.executable import Executable
from ascwfbp.program.gradients import differentiate
from ascwfbp.program.layouts import Sliced
from ascwfbp.program.nodes import Graph, Node
from ascwfbp.program.printing import show
from ascwfbp.program.training import Training, parameter_behind
from ascwfbp.program.tuner import Choice
from ascwfbp.spread.checksums import checksum


class Runner:
    """All ranks make the same calls, to all their programs, in one order."""

    def __init__(self, graph: Graph, build: Callable[[Graph], Choice], seed: int) -> None:
        self._graph, self._build = graph, build
        choice = build(graph)
        self.schedule, self.timings = choice.schedule, choice.timings
        executable = self._executable = choice.executable
        connection = self._connection = executable.connection
        self._device = connection.device
        self._seeds = Seeds(connection.gather(seed, "Sharing a program's seed")[0])
        self._drops = any(node.kind == "dropout" for node in graph.nodes)
        self._sources = [(node, executable.shape_here(node) or ()) for node in executable.sources]
        self._state = {
            node.name: torch.zeros(shape, dtype=node.dtype, device=self._device)
            for node, shape in self._sources
            if node.kind == "state"
        }
        self._loaded: dict[str, int] = {}
        self._names = {node.name for node in graph.sources if node.kind == "input"}
        self._updated = [n.name for n in executable.sources if n in executable.graph.updates]
        self._trainings: dict[frozenset[str], Training | None] = {}
        self._declared = frozenset(node.name for node in graph.sources if node.requires_grad)
        self._grouped = any(node.ranks is not None for node in graph.nodes)
        if self._declared:
            self._training(self._declared)

    def __call__(self, /, **inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(**inputs)
        if torch.is_autocast_enabled(self._device.type):  # The dtypes are the declared ones.
            with torch.autocast(self._device.type, enabled=False):
                return self(**inputs)
        tensors = self._check(inputs)
        training = self._needs_training(tensors) if torch.is_grad_enabled() else None
        seed = self._seeds.take() if self._drops else 0
        if training is not None:
            for node, _ in self._sources:
                if (parameter := parameter_behind(tensors[node.name])) is not None:
                    self._connection.note_trained(parameter, node)
            results = training(seed, tensors)
        else:
            with torch.no_grad():
                results = self._executable.call(seed, tensors, self._loaded, "")
                if self._updated:
                    results = self._write_back(inputs, tensors, results)
        return results[0] if len(results) == 1 else results

    def __str__(self) -> str:
        return show(self._executable.graph)

    def __deepcopy__(self, memo: Any) -> Runner:
        twin = copy.copy(self)
        twin._state, twin._seeds = copy.deepcopy((self._state, self._seeds), memo)
        return twin

    def state_dict(self) -> dict[str, Any]:
        """A collective: a whole copy of each state that this rank has a part of, and the seed."""
        # Under every schedule, or a call on one rank would work until the tuner slices the state.
        self._connection.gather(None, "A program's state_dict(), which all ranks must call,")
        state: dict[str, Any] = {name: part.clone() for name, part in self._state.items()}
        sliced = [
            node
            for node in self._executable.graph.sources
            if node.kind == "state" and isinstance(node.layout, Sliced)
        ]
        if sliced:
            graph = Graph(tuple(map(collectives.all_gather, sliced)))
            gather = Executable(graph, self._connection, kernels=False)
            wholes = gather.function(0, *(state[node.name] for node in gather.sources))
            state.update(
                {n.name: w for n, w in zip(sliced, wholes, strict=True) if n.name in state}
            )
        return {"version": 1, "seed": self._seeds.next, "state": state}

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Takes what any schedule saved, on any number of ranks. Every rank loads the same."""
        nodes = [node for node, _ in self._sources if node.kind == "state"]
        state = saved.get("state") if saved.get("version") == 1 else None
        if not isinstance(state, Mapping) or not isinstance(saved.get("seed"), int):
            raise ValueError("This is no program's state of version 1. Give a state_dict().")
        for node in nodes:
            if (shape := getattr(state.get(node.name), "shape", None)) != node.shape:
                found = "missing" if shape is None else list(shape)
                raise ValueError(
                    f"The state {node.name} is {found}, but must be {list(node.shape)}."
                )
        for node in nodes:
            whole, members = state[node.name], node.ranks or range(self._connection.size)
            if isinstance(node.layout, Sliced):
                whole = node.layout.part(whole, members.index(self._connection.rank), len(members))
            self._state[node.name].copy_(whole)
        self._seeds.next = saved["seed"]
        self._loaded = {node.name: checksum(state[node.name]) for node in nodes}

    def _check(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """This rank's sources, contiguous and in the code's order."""
        if not inputs.keys() <= self._names:
            unknown, known = sorted(inputs.keys() - self._names), sorted(self._names)
            raise self._connection.refuse(
                f"The program has no input {unknown[0]!r}. It takes {known}."
            )
        tensors = {}
        for node, shape in self._sources:
            value: Any = self._state[node.name] if node.kind == "state" else inputs.get(node.name)
            number = isinstance(value, int | float if node.dtype.is_floating_point else int)
            if number and not shape and node.name not in self._updated:
                value = torch.scalar_tensor(value, dtype=node.dtype, device=self._device)
            if (
                not isinstance(value, torch.Tensor)
                or value.layout != torch.strided
                or (value.shape, value.dtype, value.device) != (shape, node.dtype, self._device)
            ):
                raise self._connection.refuse(self._misfit(node, shape, value))
            tensors[node.name] = value.contiguous()
        addresses = Counter(map(torch.Tensor.data_ptr, tensors.values())) if self._updated else {}
        for name in self._updated:
            if (address := tensors[name].data_ptr()) and addresses[address] > 1:
                raise self._connection.refuse(
                    f"{name} is updated in place, but another input has its memory. Pass a clone."
                )
        return tensors

    def _misfit(self, node: Node, shape: tuple[int, ...], value: Any) -> str:
        found = "is missing" if value is None else f"is a {type(value).__name__}"
        if isinstance(value, torch.Tensor):
            sparse = "" if value.layout == torch.strided else "sparse "
            found = f"is {sparse}{value.dtype} {list(value.shape)} on {value.device}"
        return (
            f"The input {node.name} {found} on rank {self._connection.rank}. For "
            f"{node.describe()}, pass {node.dtype} {list(shape)} on {self._device} there."
        )

    def _needs_training(self, tensors: Mapping[str, torch.Tensor]) -> Training | None:
        wanted = frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)
        if wanted and (self._graph.updates or self._state):
            raise self._connection.refuse(
                f"{min(wanted)} requires a gradient, but a program with updates or state has no "
                "backward. Call it under torch.no_grad()."
            )
        if self._grouped:  # A rank cannot see whether another group's inputs need gradients.
            if missing := wanted - self._declared:
                raise self._connection.refuse(
                    f"{min(missing)} requires a gradient. In a program with groups of ranks, "
                    "declare that with input(..., requires_grad=True)."
                )
            wanted = self._declared
        return self._training(wanted) if wanted else None

    def _training(self, wanted: frozenset[str]) -> Training | None:
        if wanted not in self._trainings:
            self._connection.require_same({"the inputs with gradients": str(sorted(wanted))})
            pair = differentiate(self._graph, wanted)
            self._trainings[wanted] = Training(pair, self._build) if pair else None
        return self._trainings[wanted]

    def _write_back(
        self, inputs: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], results: Any
    ) -> Any:
        for name in self._names.intersection(self._updated):
            given, used = inputs[name], tensors[name]
            if given is used:  # Neither a kernel nor a lane tells autograd what it wrote.
                if not given.is_inference():
                    torch.autograd.graph.increment_version(given)
            else:
                given.copy_(used)
                results = tuple(given if result is used else result for result in results)
        return results
