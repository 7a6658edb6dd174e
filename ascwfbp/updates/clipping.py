"""Clips a gradient of which each rank holds a part."""

from __future__ import annotations

import math

import torch

from ascwfbp.reducer import Round


@torch.no_grad()
def clip_parts(sent: Round, max_norm: float, norm_type: float) -> tuple[torch.Tensor, float]:
    """A collective. Scales this rank's sums, and returns their whole norm and the factor."""
    lanes = sent.lanes
    parts = [lanes.own_part(m) for group in sent.buffers.groups for m in group.messages]
    counted = [part for part in parts if len(part)]
    if lanes.rank == 0:  # Every rank has all of these.
        counted += [total.values() for total in sent.sparse.values()]
    norms = torch.tensor([0.0, *(_norm(part, norm_type) for part in counted)], dtype=torch.float64)
    shares = torch.zeros(lanes.size, dtype=torch.float64, device="cpu")
    shares[lanes.rank] = torch.linalg.vector_norm(norms, norm_type)
    lanes.combine(shares, f"{sent.what}, the gradient's norm,")
    total = float(torch.linalg.vector_norm(shares, norm_type))
    factor = (
        math.nan if math.isnan(total) else min(max_norm / (total + 1e-6), 1.0)
    )  # As torch does.
    if factor != 1:
        messages = [message for group in sent.buffers.groups for message in group.messages]
        for sums in [*(messages if sent.is_whole else parts), *sent.sparse.values()]:
            sums.mul_(factor)
    like = next(iter([*parts, *sent.sparse.values()]), torch.zeros(()))
    return torch.tensor(total, dtype=_wide(like), device=like.device), factor


def _norm(part: torch.Tensor, norm_type: float) -> float:
    return float(torch.linalg.vector_norm(part, norm_type, dtype=_wide(part)))


def _wide(part: torch.Tensor) -> torch.dtype:
    return torch.promote_types(part.dtype, torch.float32)
