"""The three estimators of a region's time."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ascwfbp.profiler.operators import attention
from ascwfbp.profiler.operators import features as f
from ascwfbp.profiler.operators.records import Region

# The columns that share each constant of a plain estimator. A last one is for the region's call.
PLAIN = {
    "sum": ((f.LOOP, f.CALL, f.OPAQUE),),
    "traffic": ((f.CALL, f.OPAQUE), (f.TRAFFIC,), (f.BUFFERS,)),
}
NAMES = (*PLAIN, "gnn")
_REGIONS_AT_ONCE = 64


class Estimator:
    def __init__(self, name: str, weights: Mapping[str, Any]) -> None:
        self.name, self.weights = name, weights
        digest = hashlib.sha256(b"".join(values.tobytes() for values in weights.values()))
        self.identity = f"{name}-{digest.hexdigest()[:16]}"  # For the key of a cache.

    def predict(self, regions: Sequence[Region]) -> list[float]:
        """The seconds that each takes, once Inductor has compiled it alone."""
        seconds: list[float] = []
        for start in range(0, len(regions), _REGIONS_AT_ONCE):
            seconds += self._seconds(f.batch_of(regions[start : start + _REGIONS_AT_ONCE])).tolist()
        return seconds

    def _seconds(self, batch: f.Batch) -> Any:
        if self.name in PLAIN:
            return terms(self.name, batch) @ self.weights[self.name]
        return attention.region_seconds(self.weights, batch, _NUMPY)


def terms(name: str, batch: f.Batch) -> Any:
    """For each region, the times that a plain estimator's constants multiply."""
    sums = [f.totals(batch, batch.times[:, list(columns)].sum(1)) for columns in PLAIN[name]]
    return np.column_stack([*sums, batch.launch_seconds])


def _add_up(values: Any, groups: Any, count: int) -> Any:
    if values.ndim == 1:
        return np.bincount(groups, values, count)
    return np.add.reduceat(values, np.searchsorted(groups, np.arange(count)))  # None is empty.


_NUMPY = attention.Arrays(np, lambda values, rows: values.take(rows, 0), _add_up)
