"""Builds the nodes that communicate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ascwfbp.program.layouts import Layout, Local, ProgramError, Replicated, Sliced
from ascwfbp.program.nodes import Node
from ascwfbp.program.operators import dimension, refusal, straight


def all_reduce(x: Node) -> Node:
    _need_local("all_reduce", x)
    return _collective("all_reduce", x, Replicated, x.ranks)


def reduce_scatter(x: Node, dim: int) -> Node:
    _need_local("reduce_scatter", x)
    return _collective("reduce_scatter", x, Sliced(dimension(x, dim)), x.ranks)


def all_gather(x: Node) -> Node:
    if not isinstance(x.layout, Sliced):
        raise refusal("all_gather", [x], "it joins the parts of a Sliced tensor, and this is whole")
    return _collective("all_gather", x, Replicated, x.ranks)


def send(x: Node, to: Iterable[int]) -> Node:
    ranks = read_ranks(to)
    if x.ranks is None:
        raise refusal("send", [x], "it lies on every rank. Give its inputs a group, with ranks=")
    if x.layout != Replicated and len(ranks) != len(x.ranks):
        reason = (
            f"each rank needs one partner among {list(ranks)}. Give as many, or make it Replicated"
        )
        raise refusal("send", [x], reason)
    return _collective("send", x, x.layout, ranks)


def routes(node: Node) -> list[tuple[int, int]]:
    """A send's pairs of sender and receiver."""
    senders = node.operands[0].ranks or ()
    return [(senders[place % len(senders)], rank) for place, rank in enumerate(node.ranks or ())]


def read_ranks(ranks: Any) -> tuple[int, ...]:
    members = tuple(ranks) if isinstance(ranks, Iterable) else ()
    plain = all(type(rank) is int and rank >= 0 for rank in members)
    if not members or not plain or len(set(members)) < len(members):
        raise ProgramError(f"{ranks!r} is no group of ranks. Give different ones, such as [0, 1].")
    return members


def _need_local(name: str, x: Node) -> None:
    if x.layout == Replicated:
        raise refusal(name, [x], "every rank has this value already. Only Local tensors are summed")
    if x.layout != Local:
        raise refusal(name, [x], "the ranks hold different elements. Use all_gather")


def _collective(kind: str, x: Node, layout: Layout, ranks: tuple[int, ...] | None) -> Node:
    if x.dtype in (torch.bool, torch.int16):
        raise refusal(kind, [x], "the transports do not carry this dtype. Convert it with .to")
    cut = layout.dim if isinstance(layout, Sliced) else None
    return Node(kind, kind, x.shape, x.dtype, layout, ranks, (x,), (straight(x),), cut=cut)
