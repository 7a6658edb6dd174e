"""Catches the share of a tied table's gradient that comes first, from the model's head.

Autograd adds up a parameter's shares before any hook on it runs. So as each backward starts, this
looks near the loss for an edge that leads to the table, and hooks the node at its other end.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ascwfbp.compat import torch_private

NEAREST_EDGES = 64
AMONG_LAST = 8

_watching: weakref.WeakSet[Shares] = weakref.WeakSet()


class Shares:
    def __init__(self, on_share: Callable[[str, torch.Tensor], None]) -> None:
        self._on_share = on_share
        self._names: dict[torch.Tensor, str] = {}

    def watch(self, tables: Mapping[str, torch.Tensor]) -> None:
        """Exactly these."""
        self._names = {table: name for name, table in tables.items()}
        if tables:
            _start()
        (_watching.add if tables else _watching.discard)(self)

    def hooks(self, roots: Sequence[Any]) -> Iterator[RemovableHandle]:
        left = dict(self._names)
        for node, number, after in itertools.islice(_edges(roots), NEAREST_EDGES):
            if (name := left.pop(getattr(after, "variable", None), None)) is not None:  # type: ignore[arg-type]
                yield node.register_hook(functools.partial(self._ran, name, number))
                if not left:
                    return

    def _ran(self, name: str, number: int, shares: Any, _: object) -> None:
        if (share := shares[number]) is not None and not share.is_sparse:
            self._on_share(name, share)


def likely_tied(order: Sequence[str], tables: Mapping[str, torch.Tensor]) -> list[str]:
    """The largest table, if any, among the gradients that are ready last."""
    last = [name for name in order[-AMONG_LAST:] if name in tables]
    return sorted(last, key=lambda name: tables[name].nbytes)[-1:]


def _edges(roots: Sequence[Any]) -> Iterator[tuple[Any, int, Any]]:
    """The nearest first: a node, the number of one of its results, and the node that takes it."""
    waiting = deque(filter(None, (getattr(root, "grad_fn", None) for root in roots)))
    seen = set(waiting)
    while waiting:
        node = waiting.popleft()
        for number, (after, _) in enumerate(node.next_functions):
            if after is not None and after not in seen:
                seen.add(after)
                waiting.append(after)
                yield node, number, after


@functools.cache
def _start() -> None:
    torch_private.hook_each_backward(_hooks)


@torch_private.outside_compiler
def _hooks(roots: Sequence[Any]) -> list[RemovableHandle]:
    outermost = list(_watching) if torch_private.backward_id() == -1 else []
    return [hook for shares in outermost for hook in shares.hooks(roots)]
