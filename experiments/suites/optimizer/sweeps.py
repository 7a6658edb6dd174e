"""Short searches for the peers' best settings, one setting after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from experiments.harness.trials import Trial

Measure = Callable[[Trial], float]
MOST_DOUBLINGS = 3


class _Sweep:
    def __init__(self, start: Trial, measure: Measure, repeats: int) -> None:
        self.best = start
        self._measure, self._repeats = measure, repeats
        self._seconds: dict[Trial, float] = {}

    def attempt(self, setting: str, *values: Any) -> None:
        trials = [replace(self.best, **{setting: value}) for value in values]
        # Repeats lie apart in time: other load on the machine must not pick a poor setting.
        for trial in [trial for trial in trials if trial not in self._seconds] * self._repeats:
            self._seconds[trial] = min(self._seconds.get(trial, math.inf), self._measure(trial))
        self.best = min(self._seconds, key=self._seconds.__getitem__)

    def climb(self, setting: str, factor: float) -> None:
        """Try both neighbours of the present value, and go on for as long as an end wins."""
        middle = getattr(self.best, setting)
        self.attempt(setting, middle / factor, middle, middle * factor)
        for step in (1 / factor, factor):
            for power in range(1, MOST_DOUBLINGS):
                if getattr(self.best, setting) == middle * step**power:
                    self.attempt(setting, middle * step ** (power + 1))


def tune_ddp(start: Trial, measure: Measure, flows_are_slow: bool = False) -> Trial:
    """Gloo's connections if one may not fill the link, the bucket size, then the way of copying."""
    sweep = _Sweep(start, measure, repeats=2)
    if flows_are_slow:
        sweep.attempt("connections", 1, 2, 4, 8)
    sweep.climb("bucket_mib", 2)
    sweep.attempt("batched_copy", not start.batched_copy)
    return sweep.best


def tune_horovod(start: Trial, measure: Measure) -> Trial:
    """The cycle time, then the fusion threshold."""
    sweep = _Sweep(start, measure, repeats=1)
    sweep.climb("cycle_ms", 2)
    fusion_mib = start.bucket_mib or 0
    sweep.attempt("bucket_mib", fusion_mib / 4, fusion_mib * 4)
    return sweep.best
