"""Which elements of each node a chunk of a block covers on this rank.

Where a block is chunked along a dimension that is also sliced, chunk c is the c-th piece of every
rank's slice. A node that is whole then runs once on each of those pieces, and nothing is reordered.
"""

from __future__ import annotations

from ascwfbp.program.buffers import Buffers
from ascwfbp.program.layouts import Box, Sliced, Span, box_of, chunk, with_span
from ascwfbp.program.nodes import Node
from ascwfbp.program.stages import Block


class Tiles:
    """A span is a range along the chunked dimension. None is all of it."""

    def __init__(self, block: Block, buffers: Buffers) -> None:
        self.labels, self._chunks, self._buffers = block.labels, block.chunks, buffers
        self._ways = self._length = 1
        for node, label in block.labels.items():
            if label >= 0:
                self._length = node.shape[label]
            if label == node.cut or (node.kind == "all_gather" and self._dim(node) == label):
                self._ways = len(buffers.members(node))

    def spans(self, node: Node, index: int, side: Node | None = None) -> list[Span | None]:
        """`side` is the node whose group this rank is in: a send's operand, for the sender."""
        if not self.labels:
            return [None]
        own = self.labels[node] == node.cut
        ways = [self._place(side or node)] if own else range(self._ways)
        return [self._span(way, index) for way in ways]

    def box(self, node: Node, span: Span | None, side: Node | None = None) -> Box:
        box, label = self._buffers.box(side or node), self.labels.get(node, -1)
        return box if span is None or label < 0 else with_span(box, label, span)

    def operand_box(self, node: Node, index: int, span: Span | None) -> Box:
        operand, dim = node.operands[index], node.dim_under(index, node.cut)
        layout = operand.layout if dim is None else Sliced(dim)
        box = box_of(operand.shape, layout, self._place(node), len(self._buffers.members(node)))
        dim = node.dim_under(index, self.labels.get(node))
        return box if span is None or dim is None else with_span(box, dim, span)

    def parts(self, node: Node, index: int) -> list[list[Box]]:
        """For each reduce-scatter or all-gather of a chunk, every rank's part of it."""
        dim, size = self._dim(node), len(self._buffers.members(node))
        parts = [box_of(node.shape, Sliced(dim), rank, size) for rank in range(size)]
        if (label := self.labels.get(node)) is None:
            return [parts]
        if label == dim:
            return [[with_span(part, dim, self._span(r, index)) for r, part in enumerate(parts)]]
        spans = [self._span(way, index) for way in range(self._ways)]
        return [[with_span(part, label, span) for part in parts] for span in spans]

    def _span(self, way: int, index: int) -> Span:
        start, stop = chunk((0, self._length), way, self._ways)
        return (
            start + (stop - start) * index // self._chunks,
            start + (stop - start) * (index + 1) // self._chunks,
        )

    def _place(self, node: Node) -> int:
        return self._buffers.members(node).index(self._buffers.rank)

    @staticmethod
    def _dim(node: Node) -> int:
        layout = (node.operands[0] if node.kind == "all_gather" else node).layout
        assert isinstance(layout, Sliced)
        return layout.dim
