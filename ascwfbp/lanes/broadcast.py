"""Gives every rank one rank's tensors."""

from __future__ import annotations

import torch

from ascwfbp.lanes.agreement import require_same
from ascwfbp.lanes.lanes import Lanes


@torch.no_grad()
def send_tensors(lanes: Lanes, tensors: dict[str, torch.Tensor], root: int) -> None:
    facts = {f"tensor {name!r}": f"{t.dtype} {list(t.shape)}" for name, t in tensors.items()}
    require_same(lanes, facts, "Give every rank the same model.")
    for name, tensor in sorted(tensors.items()):
        if tensor.numel():
            staged = tensor.detach().cpu().contiguous()
            lanes.broadcast_into(staged.view(-1).view(torch.uint8), root, f"Broadcasting {name!r}")
            tensor.copy_(staged)
