"""One rank's code as it is written: which tensor holds which elements, and what is in flight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ascwfbp.program.layouts import Box, box_of, contains, intersect, is_contiguous, shape_of
from ascwfbp.program.nodes import Node


@dataclass(frozen=True)
class Place:
    """The elements `box` of a tensor that holds the elements `held`."""

    tensor: fx.Node
    held: Box
    box: Box

    @property
    def contiguous(self) -> bool:
        return is_contiguous(self.held, self.box)


def finish(wait: Any) -> None:
    wait()


class Buffers:
    def __init__(self, homes: Mapping[Node, Node], rank: int, size: int, device: torch.device):
        self.code = fx.Graph()
        self.constants: list[Any] = []
        self.homes, self.rank, self.size, self.device = homes, rank, size, device
        self._held: defaultdict[Node, list[tuple[fx.Node, Box]]] = defaultdict(list)
        self._flying: defaultdict[Node, list[tuple[Sequence[Box], fx.Node]]]
        self._flying = defaultdict(list)
        self._views: dict[Place, fx.Node] = {}
        self._constants = self.code.placeholder("constants")

    def members(self, node: Node) -> tuple[int, ...]:
        return node.ranks or tuple(range(self.size))

    def box(self, node: Node) -> Box:
        """What this rank holds of a node."""
        members = self.members(node)
        return box_of(node.shape, node.layout, members.index(self.rank), len(members))

    def emit(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if isinstance(function, str):
            return self.code.call_method(function, args, kwargs)
        return self.code.call_function(function, args, kwargs)

    def constant(self, value: Any) -> fx.Node:
        self.constants.append(value)
        return self.emit("__getitem__", self._constants, len(self.constants) - 1)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> fx.Node:
        return self.emit(torch.empty, shape, dtype=dtype, device=str(self.device))

    def hold(self, node: Node, tensor: fx.Node, box: Box) -> Place:
        self._held[node].append((tensor, box))
        return Place(tensor, box, box)

    def target(self, node: Node, box: Box) -> Place | None:
        """Where these elements must be written, if it matters."""
        if (home := self.homes.get(node)) is None:
            return None
        if not self._held[home]:
            self.hold(home, self.empty(shape_of(self.box(home)), home.dtype), self.box(home))
        self._held[node] = self._held[home][:1]
        return Place(*self._held[node][0], box)

    def room(self, node: Node, box: Box) -> Place:
        return self.target(node, box) or self.hold(node, self.empty(shape_of(box), node.dtype), box)

    def put(self, node: Node, tensor: fx.Node, box: Box) -> None:
        if (target := self.target(node, box)) is None:
            self.hold(node, tensor, box)
        else:
            self.emit("copy_", self.view(target), tensor)

    def find(self, node: Node, box: Box) -> Place:
        """Where these elements are, once they have arrived."""
        self.land(node, box)
        return next(Place(t, held, box) for t, held in self._held[node] if contains(held, box))

    def read(self, node: Node, box: Box) -> fx.Node:
        return self.view(self.find(node, box))

    def view(self, place: Place) -> fx.Node:
        if place not in self._views:
            tensor = place.tensor
            for dim, (outer, inner) in enumerate(zip(place.held, place.box, strict=True)):
                if outer != inner:
                    tensor = self.emit(
                        "narrow", tensor, dim, inner[0] - outer[0], inner[1] - inner[0]
                    )
            self._views[place] = tensor
        return self._views[place]

    def fly(self, node: Node, brought: Sequence[Box], wait: fx.Node) -> None:
        self._flying[node].append((brought, wait))

    def land(self, node: Node, box: Box | None = None) -> None:
        """Wait for the collectives that bring these elements, or for all of the node's."""
        flying, self._flying[node] = self._flying[node], []
        for brought, wait in flying:
            if box is None or any(intersect(box, one) for one in brought):
                self.emit(finish, wait)
            else:
                self._flying[node].append((brought, wait))
