"""Clips a gradient of which each rank holds a part."""

from __future__ import annotations

import math

import torch

from ascwfbp.reducer import Round


@torch.no_grad()
def clip_parts(sent: Round, max_norm: float, norm_type: float) -> tuple[torch.Tensor, float]:
    """A collective. Scales this rank's sums, and returns their whole norm and the factor."""
    lanes, groups = sent.lanes, sent.buffers.groups
    parts = [(group, group.own(m, lanes)) for group in groups for m in group.messages]
    # What every rank has is counted by the first.
    counted = [part for group, part in parts if group.is_scattered or lanes.rank == 0]
    counted += [total.values() for total in sent.sparse.values() if lanes.rank == 0]
    like = next(iter([*(part for _, part in parts), *sent.sparse.values()]), torch.zeros(()))
    found = [_norm(part, norm_type).to(like.device) for part in counted if part.numel()]
    norms = torch.stack([torch.zeros((), dtype=torch.float64, device=like.device), *found]).cpu()
    shares = torch.zeros(lanes.size, dtype=torch.float64, device="cpu")
    shares[lanes.rank] = torch.linalg.vector_norm(norms, norm_type)
    lanes.combine(shares, f"{sent.what}, the gradient's norm,")
    total = float(torch.linalg.vector_norm(shares, norm_type))
    # As torch does, a norm that is NaN makes every gradient NaN.
    factor = math.nan if math.isnan(total) else min(max_norm / (total + 1e-6), 1.0)
    if factor != 1:
        held = [m for g in groups for m in g.messages] if sent.is_whole else [p for _, p in parts]
        for sums in [*held, *sent.sparse.values()]:
            sums.mul_(factor)
    return torch.full((), total, dtype=_wide(like), device=like.device), factor


def _norm(part: torch.Tensor, norm_type: float) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(part, norm_type, dtype=_wide(part))
    return norm.double()


def _wide(part: torch.Tensor) -> torch.dtype:
    return torch.promote_types(part.dtype, torch.float32)
