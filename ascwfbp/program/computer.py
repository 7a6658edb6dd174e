"""Writes the code of one stage that computes, on one tile."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ascwfbp.program import dropout
from ascwfbp.program.buffers import Buffers, Place
from ascwfbp.program.kernels import Kernel
from ascwfbp.program.layouts import Box, Span, shape_of
from ascwfbp.program.nodes import Graph, Node, same
from ascwfbp.program.stages import Stage, is_kernel
from ascwfbp.program.tiles import Tiles


class Computer:
    def __init__(self, graph: Graph, buffers: Buffers, seed: fx.Node) -> None:
        self.kernels: dict[Any, Kernel] = {}
        self._graph, self._buffers, self._seed = graph, buffers, seed
        self._keys: dict[Node, fx.Node] = {}
        self._sums: defaultdict[Node, list[fx.Node]] = defaultdict(list)

    def run(self, stage: Stage, tiles: Tiles, span: Span | None) -> None:
        if is_kernel(stage):
            return self._kernel(stage, tiles, span)
        buffers, node = self._buffers, stage[0]
        box = tiles.box(node, span)
        places = [
            buffers.find(operand, tiles.operand_box(node, index, span))
            for index, operand in enumerate(node.operands)
        ]
        operands = list(map(buffers.view, places))
        target = buffers.target(node, box) if node.call.function is torch.matmul else None
        if target and target.contiguous and all(p.tensor is not target.tensor for p in places):
            buffers.emit(torch.matmul, *operands, out=buffers.view(target))
        else:
            self._put(node, _call(buffers.code, node, operands, self._mask(node, box)), tiles, box)

    def add_up_chunks(self) -> None:
        """Finish the sums that ran along the dimension that a block was chunked on."""
        add = functools.partial(self._buffers.emit, operator.add)
        for node, terms in self._sums.items():
            self._buffers.put(node, functools.reduce(add, terms), self._buffers.box(node))
        self._sums.clear()

    def _put(self, node: Node, tensor: fx.Node, tiles: Tiles, box: Box) -> None:
        if tiles.labels.get(node, 0) < 0:
            self._sums[node].append(tensor)
        else:
            self._buffers.put(node, tensor, box)

    def _mask(self, node: Node, box: Box) -> list[fx.Node]:
        """What a dropout needs beside its operand."""
        if node.kind != "dropout":
            return []
        buffers = self._buffers
        if node not in self._keys:
            site, by_rank = node.site
            rank, device = buffers.rank if by_rank else -1, str(buffers.device)
            self._keys[node] = buffers.emit(dropout.make_keys, self._seed, site, rank, device)
        first = torch.tensor(dropout.first_index(node.shape, box), device=buffers.device)
        return [self._keys[node], buffers.constant(first)]

    def _kernel(self, stage: Stage, tiles: Tiles, span: Span | None) -> None:
        buffers, code = self._buffers, fx.Graph()
        arguments: dict[fx.Node, fx.Node] = {}
        signature: list[tuple[tuple[int, ...], torch.dtype]] = []

        def argument(tensor: fx.Node, shape: tuple[int, ...], dtype: torch.dtype) -> fx.Node:
            if tensor not in arguments:
                arguments[tensor] = code.placeholder(f"x{len(arguments)}")
                signature.append((shape, dtype))
            return arguments[tensor]

        values: dict[Node, fx.Node] = {}
        reads: set[Place] = set()
        for node in stage:
            operands = []
            for index, operand in enumerate(node.operands):
                if operand in values:
                    operands.append(values[operand])
                    continue
                place = buffers.find(operand, tiles.operand_box(node, index, span))
                reads.add(place)
                operands.append(argument(buffers.view(place), shape_of(place.box), operand.dtype))
            mask = zip(self._mask(node, tiles.box(node, span)), [(2,), ()], strict=False)
            values[node] = _call(code, node, operands, [argument(*m, torch.int64) for m in mask])
        returned = []
        for node in filter(functools.partial(self._leaves, stage), stage):
            box = tiles.box(node, span)
            target = buffers.target(node, box) if tiles.labels.get(node, 0) >= 0 else None
            # A kernel takes its arguments to be apart, so it may not see one memory twice.
            if (
                target
                and target.contiguous
                and all(place == target or place.tensor is not target.tensor for place in reads)
            ):
                out = argument(buffers.view(target), shape_of(box), node.dtype)
                code.call_method("copy_", (out, values[node]))
            else:
                returned.append(node)
        code.output(tuple(values[node] for node in returned))
        key = (str(code), stage, *signature)
        if key not in self.kernels:
            self.kernels[key] = Kernel(code, signature, buffers.device)
        results = buffers.emit("run", buffers.constant(self.kernels[key]), *arguments)
        for index, node in enumerate(returned):
            self._put(
                node, buffers.emit(operator.getitem, results, index), tiles, tiles.box(node, span)
            )

    def _leaves(self, stage: Stage, node: Node) -> bool:
        return node in self._graph.kept or any(u not in stage for u in self._graph.users[node])


def _call(
    code: fx.Graph, node: Node, operands: Sequence[fx.Node], mask: Sequence[fx.Node]
) -> fx.Node:
    if node.call.function is same:
        return operands[0]
    args, kwargs = node.call.bind(operands)
    if mask:
        args = (*args, *mask, dropout.strides_of(node.shape))
    return code.call_function(node.call.function, args, kwargs)
