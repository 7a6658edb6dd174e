"""The private torch names that layouts and programs share. A test fails when one of them moves."""

from __future__ import annotations

import torch


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own memory, outside autograd. A plain tensor is its own part."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part
