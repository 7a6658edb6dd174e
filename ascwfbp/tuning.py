"""Decides from measured steps which candidate wins, and when to plan again.

No communication here: all ranks feed in the same numbers, and so reach the same answers.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Generator

HEAT_STEPS, FINAL_STEPS = 2, 3
LEAST_GAIN = 0.01

WINDOW_STEPS = 50
DRIFT = 1.15
COST_SHARE = 0.02

Times = list[list[float]]


def race(times: Times) -> Generator[tuple[int, int], list[float], int]:
    """Yields a candidate and how many steps to time, is sent their seconds, and returns the winner.

    `times` has a list for each candidate, and collects its seconds. The first is the cost model's
    favourite. It meets the fastest of the others in a final, and loses only by more than the noise.
    """
    for candidate, seconds in enumerate(times):
        seconds += yield candidate, HEAT_STEPS
    rival = min(range(1, len(times)), key=lambda candidate: min(times[candidate]), default=0)
    for candidate in (0, rival):
        times[candidate] += yield candidate, FINAL_STEPS
    favourite, other = statistics.median(times[0]), statistics.median(times[rival])
    scatter = statistics.median(
        [abs(seconds - favourite) for seconds in times[0]]
        + [abs(seconds - other) for seconds in times[rival]]
    )
    return rival if favourite - other > max(LEAST_GAIN * favourite, scatter) else 0


class Drift:
    """Asks for a new plan when two windows in a row are off the plan's time, on the same side.

    It waits until the last plan has cost at most COST_SHARE of the time since, and twice as long
    for each earlier plan, so that a job whose steps never settle is soon left alone.
    """

    def __init__(self, step_seconds: float, cost_seconds: float, earlier_plans: int) -> None:
        self._step_seconds = step_seconds
        self._owed_seconds = cost_seconds / COST_SHARE * 2**earlier_plans
        self._side = 0

    def is_due(self, step_seconds: float) -> bool:
        """Call after each window, with its typical step."""
        self._owed_seconds -= step_seconds * WINDOW_STEPS
        change = math.log(step_seconds / self._step_seconds)
        side = int(math.copysign(1, change)) if abs(change) > math.log(DRIFT) else 0
        again, self._side = side != 0 and side == self._side, side
        return again and self._owed_seconds <= 0
