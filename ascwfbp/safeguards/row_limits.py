"""Keeps tables with a `max_norm` alike, although a forward rescales only the rows that it looks up.

One process would have looked up every rank's rows, so before an update each rescales the others'.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist

from ascwfbp.lanes import Lanes
from ascwfbp.safeguards import neighbours

WHAT = "Sharing the rows that max_norm rescaled"


class RowLimits:
    def __init__(self) -> None:
        self._tables: dict[str, tuple[torch.Tensor, float, float]] = {}

    def find(self, lanes: Lanes, weights: Mapping[str, torch.Tensor]) -> None:
        """A collective. Keeps the tables that have the same limit on every rank."""
        limits = neighbours.row_limits(weights)
        mine = {name: [*limit, len(weights[name])] for name, limit in limits.items()}
        first, *others = lanes.pool(mine, WHAT)
        alike = [name for name in first if all(row.get(name) == first[name] for row in others)]
        self._tables = {name: (weights[name], *limits[name]) for name in alike}

    def align(self, lanes: Lanes, joined: bool = False) -> None:
        """A collective. A rank that has `joined` has old weights, so it has no say."""
        for table, limit, power in self._tables.values():
            if joined:
                nothing = torch.full((len(table),), math.inf, dtype=torch.float64, device="cpu")
                lanes.combine(nothing, WHAT, dist.ReduceOp.MIN)
                continue
            rows = table.detach()
            norms = torch.linalg.vector_norm(rows, power, dim=1).cpu().double()
            least = lanes.combine(norms.clone(), WHAT, dist.ReduceOp.MIN)
            within = least <= limit * (1 + 8 * torch.finfo(rows.dtype).eps)
            rescaled = torch.where(within & (least < norms))[0].to(rows.device)
            torch.embedding_renorm_(rows, rescaled, limit, power)
