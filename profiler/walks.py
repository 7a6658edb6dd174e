"""Finds things in nested arguments, and in autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def leaves_in(value: Any, kind: type[T]) -> list[T]:
    if isinstance(value, kind):
        return [value]
    if not isinstance(value, tuple | list | dict):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in leaves_in(item, kind)]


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
