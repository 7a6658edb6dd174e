"""Writes one rank's straight-line code for a scheduled program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ascwfbp.program.buffers import Buffers, Place
from ascwfbp.program.collectives import routes
from ascwfbp.program.computer import Computer
from ascwfbp.program.layouts import Box
from ascwfbp.program.links import Link
from ascwfbp.program.memory import find_homes, is_consumed
from ascwfbp.program.nodes import SOURCES, Graph, Node
from ascwfbp.program.stages import Block, Stage, communicates, plan
from ascwfbp.program.tiles import Tiles

LAG = 3
"""How many chunks start after one has left, before anything waits for it."""


class Lowering:
    """The code takes the seed and then the sources that this rank holds, sorted by name."""

    def __init__(
        self,
        graph: Graph,
        rank: int,
        size: int,
        device: torch.device,
        link: Callable[[tuple[int, ...]], Link],
    ) -> None:
        blocks = plan(graph)
        self._graph, self._link = graph, link
        buffers = self._buffers = Buffers(find_homes(graph, blocks), rank, size, device)
        self._computer = Computer(graph, buffers, buffers.code.placeholder("seed"))
        for index, source in enumerate(filter(self._here, graph.sources)):
            buffers.hold(source, buffers.code.placeholder(f"source{index}"), buffers.box(source))
        for block in blocks:
            self._block(block)
        buffers.code.output(self._results())
        module = fx.GraphModule(torch.nn.Module(), buffers.code)
        self.kernels = list(self._computer.kernels.values())
        self.function = functools.partial(module.forward, buffers.constants)

    def _here(self, node: Node) -> bool:
        return self._buffers.rank in self._buffers.members(node)

    def _block(self, block: Block) -> None:
        buffers = self._buffers
        tiles = Tiles(block, buffers)
        for home in filter(None, map(buffers.homes.get, block.nodes)):
            for reader in self._graph.users[home] if home.kind in SOURCES else ():
                buffers.land(reader)  # It may still be sending what this block overwrites.
        delay: dict[Node, int] = {}
        for stage in block.stages:
            inside = [o for node in stage for o in node.operands if o in delay]
            ticks = max((delay[o] + LAG * communicates([o]) for o in inside), default=0)
            delay.update(dict.fromkeys(stage, ticks))
        for tick in range(block.chunks + max(delay.values())):
            for stage in block.stages:
                if 0 <= (index := tick - delay[stage[0]]) < block.chunks:
                    self._stage(stage, tiles, index)
        self._computer.add_up_chunks()

    def _stage(self, stage: Stage, tiles: Tiles, index: int) -> None:
        node = stage[0]
        if node.kind == "send":
            self._send(node, tiles, index)
        elif not self._here(node):
            return
        elif node.kind in ("reduce_scatter", "all_gather"):
            for parts in tiles.parts(node, index):
                self._half(node, parts)
        else:
            for span in tiles.spans(node, index):
                if node.kind == "all_reduce":
                    self._all_reduce(node, tiles.box(node, span))
                else:
                    self._computer.run(stage, tiles, span)

    def _start(self, ranks: tuple[int, ...], method: str, *args: Any) -> fx.Node:
        return self._buffers.emit(method, self._buffers.constant(self._link(ranks)), *args)

    def _all_reduce(self, node: Node, box: Box) -> None:
        buffers = self._buffers
        source = buffers.find(node.operands[0], box)
        if node not in buffers.homes and is_consumed(self._graph, node.operands[0]):
            place = buffers.hold(node, buffers.view(source), box)
        else:
            place = self._move(source, buffers.room(node, box))
        buffers.fly(node, [box], self._start(buffers.members(node), node.kind, buffers.view(place)))

    def _half(self, node: Node, parts: Sequence[Box]) -> None:
        buffers, members = self._buffers, self._buffers.members(node)
        operand, own = node.operands[0], parts[members.index(buffers.rank)]
        if node.kind == "reduce_scatter":
            pieces = [buffers.read(operand, part) for part in parts]
            out = buffers.view(buffers.room(node, own))
            buffers.fly(node, [own], self._start(members, node.kind, pieces, out))
        else:
            self._move(buffers.find(operand, own), buffers.room(node, own))
            pieces = [buffers.view(buffers.room(node, part)) for part in parts]
            buffers.fly(node, parts, self._start(members, node.kind, pieces))

    def _send(self, node: Node, tiles: Tiles, index: int) -> None:
        buffers, operand = self._buffers, node.operands[0]
        for sender, receiver in routes(node):
            if buffers.rank not in (sender, receiver):
                continue
            pair = (min(sender, receiver), max(sender, receiver))
            side = operand if buffers.rank == sender else node
            for span in tiles.spans(node, index, side):
                box = tiles.box(node, span, side)
                if sender == receiver:
                    self._move(buffers.find(operand, box), buffers.room(node, box))
                elif side is operand:
                    buffers.fly(node, [], self._start(pair, "send", buffers.read(operand, box)))
                else:
                    out = buffers.view(buffers.room(node, box))
                    buffers.fly(node, [box], self._start(pair, "receive", out))

    def _move(self, source: Place, target: Place) -> Place:
        if source != target:
            self._buffers.emit("copy_", self._buffers.view(target), self._buffers.view(source))
        return target

    def _results(self) -> tuple[fx.Node, ...]:
        buffers, graph = self._buffers, self._graph
        for node in graph.nodes:
            buffers.land(node)
        updated = {new: old for old, new in graph.updates.items() if old.kind == "input"}
        results = []
        for node in graph.outputs:
            if not self._here(node):
                results.append(buffers.empty((0,), node.dtype))
                continue
            tensor = buffers.read(updated.get(node, node), buffers.box(node))
            shared = buffers.homes.get(node, node).kind in (*SOURCES, "view")
            results.append(
                buffers.emit("clone", tensor) if shared and node not in updated else tensor
            )
        for old, new in graph.updates.items():
            if self._here(old):
                self._move(buffers.find(new, buffers.box(old)), buffers.find(old, buffers.box(old)))
        return tuple(results)
