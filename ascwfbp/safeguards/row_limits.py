"""Keeps tables with a `max_norm` alike, although a forward rescales only the rows that it looks up.

One process would have looked up every rank's rows, so before an update each rescales the others'.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping

import torch
import torch.distributed as dist

from ascwfbp.engine.arrivals import add_hook
from ascwfbp.lanes import Lanes
from ascwfbp.profiler.rows import touched
from ascwfbp.safeguards import neighbours

WHAT = "Sharing the rows that max_norm rescaled"


class RowLimits:
    def __init__(self) -> None:
        self._tables: dict[str, _Table] = {}

    def find(self, lanes: Lanes, weights: Mapping[str, torch.Tensor], joined: bool) -> None:
        """A collective. Keeps and aligns the tables that have the same limit on every rank."""
        limits = neighbours.row_limits(weights)
        mine = {name: [*limit, len(weights[name])] for name, limit in limits.items()}
        first, *others = lanes.pool(mine, WHAT)
        alike = [name for name in first if all(row.get(name) == first[name] for row in others)]
        self._tables = {name: _Table(name, weights[name], *limits[name]) for name in alike}
        self.align(lanes, joined)

    def align(self, lanes: Lanes, joined: bool) -> None:
        """A collective. A rank that has `joined` has old weights, so it has no say."""
        for table in self._tables.values():
            table.align(lanes, joined)


class _Table:
    def __init__(self, name: str, weight: torch.Tensor, limit: float, power: float) -> None:
        self._name, self._weight, self._limit, self._power = name, weight, limit, power
        self._used: list[torch.Tensor] = []  # The rows that this rank's passes gave a gradient.
        used = self._used

        def note(grad: torch.Tensor | None) -> None:
            if grad is not None and not grad.is_sparse:
                used.append(touched(grad) | used.pop() if used else touched(grad))

        weakref.finalize(self, add_hook(weight.register_hook, weight, note).remove)

    def align(self, lanes: Lanes, joined: bool) -> None:
        rows = self._weight.detach()
        limit = self._limit * (1 + 8 * torch.finfo(rows.dtype).eps)
        norms = torch.linalg.vector_norm(rows, self._power, dim=1).cpu().double()
        unscaled = (norms > limit) & (self._used.pop().cpu() if self._used else False)
        mine = torch.stack([norms, -unscaled.double()])
        least, misused = lanes.combine(
            mine.fill_(math.inf) if joined else mine, WHAT, dist.ReduceOp.MIN
        )
        within = least <= limit
        if (within & (misused < 0)).any():
            raise RuntimeError(
                f"{self._name!r} has a max_norm and is also used outside its lookups, as by a tied "
                "head. That use would miss the rescaling by other ranks' lookups. Leave max_norm "
                f"out, and call weight.data.renorm_({self._power:g}, 0, {self._limit:g}) after "
                "each step."
            )
        if not joined:
            rescaled = torch.where(within & (least < norms))[0].to(rows.device)
            torch.embedding_renorm_(rows, rescaled, self._limit, self._power)
