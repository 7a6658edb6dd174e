"""Cuts a backward graph into regions, has Inductor compile each, and runs them in turn."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ascwfbp.compiler import torch_private
from ascwfbp.compiler.backward import Backward, Members
from ascwfbp.compiler.torch_private import Boxed


@dataclass(frozen=True)
class Piece:
    """A region's part of the graph."""

    nodes: list[fx.Node]
    reads: list[fx.Node]
    writes: list[fx.Node]
    gradients: dict[int, fx.Node]  # By the position of the forward's input.
    later: frozenset[fx.Node]  # What the regions after it read.
    shared: set[int]  # Gradients in memory that those read too.


@dataclass(frozen=True)
class Program:
    inputs: list[fx.Node]
    regions: list[tuple[Piece, Boxed]]
    gradients: list[list[int]]  # Of each region that has any.


class Run:
    """One backward pass. It holds each value until the last region that reads it."""

    def __init__(self, program: Program, arguments: list[Any]) -> None:
        self._values = dict(zip(program.inputs, arguments, strict=True))
        arguments.clear()
        self._regions = iter(program.regions)
        self._gradients: dict[int, torch.Tensor] = {}

    def take(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """Run as many regions as it takes to get these inputs' gradients."""
        with torch_private.without_autocast():
            while not all(index in self._gradients for index in indices):
                self._run(*next(self._regions))
        return [self._gradients.pop(index) for index in indices]

    def _run(self, piece: Piece, compiled: Boxed) -> None:
        values = self._values
        arguments = [
            values[node] if node in piece.later else values.pop(node) for node in piece.reads
        ]
        results = dict(zip(piece.writes, compiled(arguments), strict=True))
        values.update((node, value) for node, value in results.items() if node in piece.later)
        for index, node in piece.gradients.items():
            self._gradients[index] = (
                results[node].clone() if index in piece.shared else results[node]
            )


def compile_regions(
    backward: Backward, regions: Sequence[Members]
) -> Generator[None, None, Program]:
    """Pauses after each region."""
    examples, compiled = dict(backward.examples), []
    # Convolutions run channels-last, and going back at every cut would cost two copies.
    any_strides = "convolution" in backward.kinds.values() and not any(
        "as_strided" in str(node.target) for node in backward.module.graph.nodes
    )
    for piece in _pieces(backward, regions):
        free = [any_strides and node not in piece.gradients.values() for node in piece.writes]
        inputs = [examples[node] for node in piece.reads]
        call, outputs = torch_private.compile_region(_module(backward, piece), inputs, free)
        examples |= {n: v for n, v in zip(piece.writes, outputs, strict=True) if n not in examples}
        compiled.append((piece, call))
        yield
    gradients = [list(piece.gradients) for piece, _ in compiled if piece.gradients]
    return Program(list(backward.examples), compiled, gradients)


def _pieces(backward: Backward, regions: Sequence[Members]) -> list[Piece]:
    home = {name: number for number, (_, own) in enumerate(regions) for name in own}

    def home_of(node: fx.Node | None) -> int | None:
        return None if node is None else home[node.name]

    sizes = [node for node, value in backward.examples.items() if isinstance(value, torch.SymInt)]
    pieces: list[Piece] = []
    later: frozenset[fx.Node] = frozenset()
    for number in reversed(range(len(regions))):
        gradients = {
            index: node
            for index, node in enumerate(backward.outputs)
            if node is not None and (home_of(backward.last_behind(node)) or 0) == number
        }
        passed = [node for node in later if home_of(backward.producer(node)) == number]
        writes = sorted({*passed, *gradients.values()})
        nodes, reads = _needed_for(backward, writes, regions[number][0])
        shared = {index for index, node in gradients.items() if backward.viewed(node) in later}
        given = sorted(reads.union(sizes))
        pieces.append(Piece(sorted(nodes), given, writes, gradients, later, shared))
        later = later.union(given)
    return pieces[::-1]


def _needed_for(
    backward: Backward, writes: list[fx.Node], members: frozenset[str]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that a region computes, and those that it is given."""
    nodes, reads, stack = set(), set(), list(writes)
    while stack:
        node = stack.pop()
        producer = backward.producer(node)
        if node.op == "placeholder" or (producer is not None and producer.name not in members):
            reads.add(node)
        elif node not in nodes:
            nodes.add(node)
            stack += node.all_input_nodes
    return nodes, reads


def _module(backward: Backward, piece: Piece) -> fx.GraphModule:
    graph, copies = fx.Graph(), {}
    for node in piece.reads:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in piece.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in piece.writes))
    return fx.GraphModule(backward.module, graph)
