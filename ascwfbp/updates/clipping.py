"""Measures and scales a gradient of which each rank holds a part."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.devices import is_gpu
from ascwfbp.reducer import Round
from ascwfbp.reducer.snapshot import grads_of


@torch.no_grad()
def norm_of_parts(sent: Round, norm_type: float, purpose: Sequence[float]) -> torch.Tensor | None:
    """A collective. None unless all ranks give the same `purpose`, and so will scale alike.

    On NCCL the host does not stop: the norm stays on the GPU, and is sound after `Lanes.confirm`.
    """
    sent.follow_all()
    lanes, buffers, what = sent.lanes, sent.buffers, f"{sent.what}, the gradient's norm,"
    buffers.streams.use()
    parts = [lanes.own_part(message) for group in buffers.groups for message in group.messages]
    parts += [total.values() for total in sent.sparse.values() if lanes.rank == 0]
    rows = torch.zeros(lanes.size, 2 + len(purpose), dtype=torch.float64, device="cpu")
    rows[lanes.rank, 1:] = rows.new_tensor([norm_type, *purpose])
    entries = sent.packer.entries if lanes.streams_can_wait else ()
    on_nccl = next((entry.device for entry in entries if is_gpu(entry.device)), None)
    norms = rows.new_zeros(lanes.size, device=on_nccl) if on_nccl else rows[:, 0]
    if found := [_norm(part, norm_type).to(norms.device) for part in parts if part.numel()]:
        norms[lanes.rank] = _norm(torch.stack(found), norm_type)
    lanes.wait(lanes.sum_now(rows.view(-1)), what)
    if not (rows[:, 1:] == rows[0, 1:]).all():
        return None
    if on_nccl:
        lanes.follow(lanes.all_reduce(0, norms), what)
    return _norm(norms, norm_type)


@torch.no_grad()
def scale_parts(sent: Round, factor: torch.Tensor) -> None:
    """All the sums that this rank holds, and the local gradients, which may yet go again."""
    if factor.is_cpu and factor == 1:
        return
    sums = [
        message if sent.is_whole else group.own(message, sent.lanes)
        for group in sent.buffers.groups
        for message in group.messages
    ]
    local = [grad.detach() for grad in grads_of(sent.packer.parameters) if grad is not None]
    torch_private.scale_all([*sums, *sent.sparse.values(), *local], factor)


def _norm(part: torch.Tensor, norm_type: float) -> torch.Tensor:
    if norm_type == math.inf:  # torch's own is many times slower on the CPU.
        return torch.maximum(part.amax(), -part.amin()).double()
    wide = torch.promote_types(part.dtype, torch.float32)
    if norm_type == 2 and part.dtype == wide and part.is_cpu:  # Likewise.
        return part.flatten().dot(part.flatten()).double().sqrt()
    norm: torch.Tensor = torch.linalg.vector_norm(part, norm_type, dtype=wide)
    return norm.double()
