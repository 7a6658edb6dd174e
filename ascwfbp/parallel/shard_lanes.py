"""FSDP2's collectives on our lanes, for the CPU.

There torch's own do not overlap with compute, and its reduce-scatter is a whole all-reduce.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascwfbp.lanes import Lanes, Work

GATHERING, SCATTERING = LANES = range(2)


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class Gatherer(_Collective):
    """One block's. It is open from a call until FSDP2 has waited for that."""

    def __init__(self, lanes: Lanes, name: str) -> None:
        self.is_open = False
        self._lanes, self._what = lanes, f"Gathering {name or 'the model'}"

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> dist.Work:
        """The input is this rank's part of the output."""
        self.is_open = True
        return _Arrival(self, self._lanes.all_gather(GATHERING, output_tensor))

    def finish(self, work: Work) -> None:
        self._lanes.wait(work, self._what)
        self.is_open = False


class _Arrival(dist.Work):  # type: ignore[misc]
    def __init__(self, gatherer: Gatherer, work: Work) -> None:
        super().__init__()
        self._gatherer, self._work = gatherer, work

    def wait(self, timeout: object = None) -> bool:
        self._gatherer.finish(self._work)
        return True


class Sums:
    """The reduce-scatter that is under way. FSDP2 has made `.grad`s of its output already."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._pending: tuple[Work, Tensor, Tensor] | None = None

    def start(self, output: Tensor, terms: Tensor) -> None:
        self.finish()
        self._pending = self._lanes.reduce_scatter(SCATTERING, terms), output.zero_(), terms

    def finish(self) -> None:
        """It adds, since the loss may use a parameter directly."""
        if self._pending is not None:
            (work, output, terms), self._pending = self._pending, None
            self._lanes.wait(work, "Summing the gradients")
            output.add_(self._lanes.own_part(terms))


class Scatterer(_Collective):
    """One block's. `parameters` are its sharded ones, which the runtime keeps current."""

    def __init__(self, sums: Sums) -> None:
        self.parameters: list[Tensor] = []
        self._sums = sums

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._sums.start(output_tensor, input_tensor)
        if any(p.grad is not None for p in self.parameters):  # FSDP2 will add to those at once.
            self._sums.finish()
