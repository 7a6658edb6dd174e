"""A few numbers that change with almost any change to a tensor, even one through `.data`."""

from __future__ import annotations

import torch

PHASES = 61  # A prime, so that it does not line up with rows that add up to zero.


@torch.no_grad()
def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """The norm, then the sums of every PHASESth element. They stay on the tensor's device."""
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    values = values if values.dtype is torch.float64 else values.float()
    rows, rest = divmod(len(values), PHASES)
    sums = values[rest:].view(rows, PHASES).sum(0)
    sums[:rest] += values[:rest]
    return torch.cat([torch.linalg.vector_norm(values)[None], sums]).nan_to_num(-1.0)


def is_zero(found: torch.Tensor) -> bool:
    return not found.any()
