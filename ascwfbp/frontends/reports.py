"""Keeps what a job has measured, and writes its report when the environment asks for one."""

from __future__ import annotations

import itertools

from ascwfbp import report
from ascwfbp.engine import Extension
from ascwfbp.engine.planning.planner import Planner
from ascwfbp.profiler.observation import Observation
from ascwfbp.solver import Schedule

NO_PROFILE = (
    "A report needs the profile, which a job with several ranks takes in its first 8 steps, "
    "unless it is given a saved schedule."
)
ALONE = "There is no report, as a job of one rank sends nothing. Ask only if ascwfbp.size() > 1."
_numbers = itertools.count()


class Reports(Extension):
    def __init__(self) -> None:
        self._last: Observation | None = None  # Kept so that a closed engine can still report.
        self._number: int | None = None

    @property
    def last_schedule(self) -> Schedule | None:
        return self._last.schedule if self._last else None

    def report(self, planner: Planner | None) -> report.Report:
        if (observation := planner.observe() if planner else self._last) is None:
            raise RuntimeError(NO_PROFILE)
        return report.Report(observation)

    def plan_settled(self, planner: Planner) -> None:
        self._last = planner.observe() or self._last
        if not (planner.lanes.speaks and report.is_asked()):
            return
        if self._last is None:
            planner.say(f"no report was written. {NO_PROFILE}")
            return
        self._number = next(_numbers) if self._number is None else self._number
        report.save_if_asked(self._last, self._number)
