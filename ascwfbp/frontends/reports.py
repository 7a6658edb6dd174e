"""Writes a job's report when the environment asks for one."""

from __future__ import annotations

import itertools

from ascwfbp import report
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.profiler.observation import Observation

_numbers = itertools.count()


class Reports:
    def __init__(self) -> None:
        self.last: Observation | None = None  # Kept so that a closed optimizer can still report.
        self._number: int | None = None

    def offer(self, planner: Planner, speaks: bool) -> None:
        """When a plan has settled, and at the end."""
        self.last = planner.observe() or self.last
        if not (speaks and report.is_asked()):
            return
        if self.last is None:
            planner.say(f"no report was written. {NO_PROFILE}")
            return
        self._number = next(_numbers) if self._number is None else self._number
        report.save_if_asked(self.last, self._number)


NO_PROFILE = (
    "A report needs the profile, which a job with several ranks takes in its first 8 steps, "
    "unless it is given a saved schedule."
)
