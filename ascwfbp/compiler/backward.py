"""AOTAutograd's backward graph, as the solver sees it."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ascwfbp.compiler.choice import Cut
from ascwfbp.profiler.operators import kinds
from ascwfbp.profiler.operators.records import FUSIBLE_KINDS
from ascwfbp.solver.fusion import Candidate, Graph, Node

CHEAP_KINDS = ("pointwise", "transcendental", "copy", "fill")

Members = tuple[frozenset[str], frozenset[str]]
"""The operators that a region computes, and those of them that are no copies."""


class Backward:
    """Output i is the gradient of the forward's input i.

    Operators are the calls that do work. Views and sums of sizes go wherever they are read.
    """

    def __init__(self, module: fx.GraphModule, examples: list[Any]) -> None:
        self.module = module
        self.examples = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
        self.outputs: Sequence[fx.Node | None] = module.graph.output_node().args[0]  # type: ignore[assignment]
        self.kinds: dict[fx.Node, str] = {}
        self.bases: dict[fx.Node, list[fx.Node]] = {}  # The operators and inputs behind each node.
        for node in module.graph.nodes:
            kind = _kind(node) if node.op == "call_function" else "view"
            if kind != "view":
                self.kinds[node] = kind
            own = kind != "view" or node.op == "placeholder"
            self.bases[node] = [node] if own else self._behind(node)

    @classmethod
    def of(cls, module: fx.GraphModule, examples: list[Any], count: int) -> Backward | None:
        """None if the graph cannot be cut."""
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        if any(n.is_impure(impure_random=False) or n.meta.get("unbacked_bindings") for n in calls):
            return None
        self = cls(module, examples)
        returned = [node.meta.get("val") for node in filter(None, self.outputs)]
        plain = all(map(torch.is_tensor, returned)) and all(map(_gives_tensors, self.kinds))
        return self if plain and self.kinds and len(self.outputs) == count else None

    def producer(self, node: fx.Node) -> fx.Node | None:
        """The operator whose result this is, if it is one that can pass between regions."""
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        return source if source in self.kinds else None

    def viewed(self, node: fx.Node) -> fx.Node:
        """The result or the input whose memory this node shares."""
        while self.producer(node) is None and node.all_input_nodes:
            node = node.all_input_nodes[0]
        return node

    def last_behind(self, node: fx.Node) -> fx.Node | None:
        return max((base for base in self.bases[node] if base in self.kinds), default=None)

    def graph(self, names: Mapping[int, str]) -> Graph:
        gradients: dict[fx.Node | None, list[str]] = {}
        for index, output in enumerate(self.outputs):
            if output is not None:
                made = gradients.setdefault(self.last_behind(output), [])
                made += [names[index]] if index in names else []
        return Graph(
            [
                Node(
                    node.name,
                    tuple(base.name for base in self._behind(node) if base in self.kinds),
                    tuple(gradients.get(node, ())),
                    returned=node in gradients,
                    cheap=kind in CHEAP_KINDS,
                    fusible=kind in FUSIBLE_KINDS,
                )
                for node, kind in self.kinds.items()
            ]
        )

    def digest(self, names: Mapping[int, str]) -> str:
        forms = [
            (v.shape, v.dtype, v.device.type) for v in self.examples.values() if torch.is_tensor(v)
        ]
        text = f"{self.module.graph}{forms}{names}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def regions_for(self, cuts: Sequence[Cut], names: Mapping[int, str]) -> list[Members]:
        """A graph that was not searched, such as one for a new shape, ends its regions alike."""
        if not cuts:
            return []
        graph, digest, mine = self.graph(names), self.digest(names), set(names.values())
        cut = max(
            cuts, key=lambda c: (c.graph == digest, sum(len(mine & {*g}) for g in c.gradients))
        )
        if cut.graph == digest:
            candidate = Candidate(
                tuple(map(graph.set_of, cut.operators)), graph.set_of(cut.recomputed)
            )
        else:
            makers = {name: node.name for node in graph.nodes for name in node.gradients}
            stages = [[makers[n] for n in stage if n in makers] for stage in cut.gradients[:-1]]
            candidate = graph.in_stages(map(graph.set_of, stages))
        return [
            (frozenset(graph.names(members)), frozenset(graph.names(own)))
            for (members, _), own in zip(graph.parts(candidate), candidate.regions, strict=True)
        ]

    def _behind(self, node: fx.Node) -> list[fx.Node]:
        return list(dict.fromkeys(b for source in node.all_input_nodes for b in self.bases[source]))


def _kind(node: fx.Node) -> str:
    return kinds.kind_of(node.target, any(map(torch.is_tensor, _values(node))))


def _gives_tensors(node: fx.Node) -> bool:
    return all(value is None or torch.is_tensor(value) for value in _values(node))


def _values(node: fx.Node) -> Sequence[Any]:
    value = node.meta.get("val")
    return value if isinstance(value, list | tuple) else [value]
