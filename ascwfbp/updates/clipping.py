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
        counted += [e.parameter.grad.values() for e in sent.sparse if e.parameter.grad is not None]
    norms = torch.tensor([0.0, *(_norm(part, norm_type) for part in counted)], dtype=torch.float64)
    shares = torch.zeros(lanes.size, dtype=torch.float64, device="cpu")
    shares[lanes.rank] = torch.linalg.vector_norm(norms, norm_type)
    lanes.combine(shares, f"{sent.what}, the gradient's norm,")
    total = float(torch.linalg.vector_norm(shares, norm_type))
    factor = (
        math.nan if math.isnan(total) else min(max_norm / (total + 1e-6), 1.0)
    )  # As torch does.
    if factor != 1:
        for part in parts:
            part.mul_(factor)
    return parts[0].new_tensor(total, dtype=_wide(parts[0])), factor


def _norm(part: torch.Tensor, norm_type: float) -> float:
    return float(torch.linalg.vector_norm(part, norm_type, dtype=_wide(part)))


def _wide(part: torch.Tensor) -> torch.dtype:
    return torch.promote_types(part.dtype, torch.float32)
