"""Decides from measured steps when to plan again. All ranks feed in the same numbers."""

from __future__ import annotations

import math

WINDOW_STEPS = 50
DRIFT = 1.15
COST_SHARE = 0.02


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
