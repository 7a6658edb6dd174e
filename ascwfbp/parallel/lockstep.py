"""Checks that all ranks make the same call, since messages of unequal length crash a transport."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Sequence

import torch

from ascwfbp.agreement import require_same
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.lane import Work

FIRST_AUDITS, AUDIT_EVERY = 2, 256
FIX = (
    "Every rank must call the model alike, and with the same whole batch. To give each rank a "
    "batch of its own, of equal size, pass split_batch=True."
)


class Lockstep:
    """A digest travels while the first operators run. Now and then it covers the values too."""

    def __init__(self, lanes: Lanes) -> None:
        self.calls = 0
        self._lanes = lanes
        self._pending: tuple[Work, torch.Tensor, int, dict[str, str]] | None = None

    def begin(self, facts: dict[str, str], same: Sequence[torch.Tensor], sends: bool) -> None:
        """`same` should be equal on all ranks. A call that never `sends` is only audited."""
        self.settle()
        self.calls += 1
        audit = self.calls <= FIRST_AUDITS or self.calls % AUDIT_EVERY == 0
        if not (audit or sends):
            return
        facts = {**facts, "recording gradients": str(torch.is_grad_enabled())}
        if audit:
            facts["the checksum of the inputs"] = str([_checksum(tensor) for tensor in same])
        mine = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:5], "big")
        total = torch.tensor([mine], device="cpu")
        self._pending = self._lanes.sum_now(total), total, mine, facts

    def settle(self) -> None:
        if self._pending is None:
            return
        (work, total, mine, facts), self._pending = self._pending, None
        self._lanes.wait(work, f"Call {self.calls} of the model")
        if total.item() != mine * self._lanes.size:
            require_same(self._lanes, facts, FIX)


def _checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
