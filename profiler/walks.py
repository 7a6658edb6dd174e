"""Finds things in nested arguments, and in autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.fx.node import map_aggregate

T = TypeVar("T")


def leaves_in(value: Any, kind: type[T]) -> list[T]:
    """In the order in which `map_aggregate` meets them."""
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def nodes_behind(
    tensors: Iterable[torch.Tensor], ends: Iterable[torch.Tensor] = ()
) -> Iterator[Any]:
    """Each node that a backward from the tensors would reach, other than through the `ends`."""
    seen: set[Any] = {None, *(end.grad_fn for end in ends)}
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [source for source, _ in node.next_functions]
