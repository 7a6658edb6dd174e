"""Tries each codec on a sample of a job's gradients: its time, its bytes and its error."""

from __future__ import annotations

import torch

from ascwfbp.compat.devices import Clock, is_gpu
from ascwfbp.solver import CodecCost
from ascwfbp.solver.schedule import NARROW
from ascwfbp.wire import Codec, codec_for, is_coded
from ascwfbp.wire.formats import BLOCK, room

SAMPLE_BYTES = 2 << 20
GPU_BYTES = 16 << 20  # With less, the time would be that of the launches.
TRIALS = 3


class Sample:
    """Evenly spaced blocks of each tensor's latest gradient. Taking them never waits for a GPU."""

    def __init__(self, total_bytes: int) -> None:
        self._stride = total_bytes // SAMPLE_BYTES + 1
        self._blocks: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def take(self, name: str, grad: torch.Tensor | None) -> None:
        if grad is not None and grad.layout is torch.strided and grad.is_floating_point():
            blocks = grad.reshape(-1)[: grad.numel() // BLOCK * BLOCK].view(-1, BLOCK)
            self._blocks[name] = blocks[:: self._stride].to(torch.float32, copy=True)

    def costs(self, device: torch.device, dtype: torch.dtype, lossless: bool) -> list[CodecCost]:
        """For gradients of that type, which are coded on that device."""
        values, costs = self._values(device), []
        for wire in ("lossless",) * (lossless and not is_gpu(device)) + NARROW:
            if is_coded(wire, dtype):
                costs.append(_cost(codec_for(wire, device, 0), values, dtype.itemsize))
            elif wire in NARROW:
                costs.append(CodecCost(wire, 1.0))
        return costs

    def _values(self, device: torch.device) -> torch.Tensor:
        """Blocks of zeros are left out, as most are in tables that travel as rows."""
        taken, self._blocks = [blocks.to(device) for blocks in self._blocks.values()], {}
        blocks = torch.cat([torch.zeros(1, BLOCK, dtype=torch.float32, device=device), *taken])
        blocks = blocks[blocks.isfinite().all(1) & (blocks != 0).any(1)]
        if not len(blocks):
            blocks = torch.linspace(-1, 1, BLOCK, dtype=torch.float32, device=device)
        least = GPU_BYTES if is_gpu(device) else SAMPLE_BYTES // 2
        return blocks.view(-1).repeat(-(-least // blocks.nbytes))


def _cost(codec: Codec, values: torch.Tensor, element_bytes: int) -> CodecCost:
    data = torch.empty(room(codec.wire, len(values)), dtype=torch.uint8, device=values.device)
    decoded, clock, seconds = torch.empty_like(values), Clock(values.device), []
    for _ in range(TRIALS):
        began = clock.now()
        first_half = codec.encode(values, data)
        codec.decode(data, decoded)
        seconds.append(clock.between(began, clock.now()))
    norm = torch.linalg.vector_norm
    error = norm(decoded.sub_(values), dtype=torch.float64) / norm(values, dtype=torch.float64)
    # The second half carries sums, which fill the lower bits that gradients may lack.
    second_half = codec.encode(decoded.copy_(values).add_(values.flip(0)), data)
    size = len(values) * element_bytes
    share = min((first_half + second_half) / (2 * size), 1.0)
    return CodecCost(codec.wire, share, min(seconds) / size, float(error.nan_to_num(1, 1)))
