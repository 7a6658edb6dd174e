"""Measures and scales a gradient of which each rank holds a part."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ascwfbp.reducer import Round


@torch.no_grad()
def norm_of_parts(sent: Round, norm_type: float, purpose: Sequence[float]) -> float | None:
    """A collective. None unless all ranks give the same `purpose`, and so will scale alike."""
    sent.collect_all()
    lanes, buffers = sent.lanes, sent.buffers
    buffers.streams.use()
    parts = [lanes.own_part(message) for group in buffers.groups for message in group.messages]
    parts += [total.values() for total in sent.sparse.values() if lanes.rank == 0]
    found = [_norm(part, norm_type) for part in parts if part.numel()]
    rows = torch.zeros(lanes.size, 2 + len(purpose), dtype=torch.float64, device="cpu")
    rows[lanes.rank, 1:] = rows.new_tensor([norm_type, *purpose])
    if found:
        rows[lanes.rank, 0] = _norm(torch.stack([n.to(found[0].device) for n in found]), norm_type)
    lanes.wait(lanes.sum_now(rows.view(-1)), f"{sent.what}, the gradient's norm,")
    return float(_norm(rows[:, 0], norm_type)) if (rows[:, 1:] == rows[0, 1:]).all() else None


@torch.no_grad()
def scale_parts(sent: Round, factor: float) -> None:
    """All the sums that this rank holds."""
    for group in sent.buffers.groups:
        for message in group.messages:
            (message if sent.is_whole else group.own(message, sent.lanes)).mul_(factor)
    for total in sent.sparse.values():
        total.mul_(factor)


def _norm(part: torch.Tensor, norm_type: float) -> torch.Tensor:
    if norm_type == math.inf:  # torch's own is many times slower on the CPU.
        return torch.maximum(part.amax(), -part.amin()).double()
    wide = torch.promote_types(part.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(part, norm_type, dtype=wide)
    return norm.double()
