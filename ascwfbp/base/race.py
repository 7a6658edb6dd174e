"""Decides from measured steps which candidate wins.

No communication here: all ranks feed in the same numbers, and so reach the same answers.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Generator, Sequence

HEAT_STEPS, FINAL_STEPS = 2, 3
LEAST_GAIN = 0.01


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


def race_now(
    trials: Sequence[Callable[[], float]], budget_seconds: float = math.inf
) -> tuple[int, list[float]]:
    """The winner of `race` and each candidate's median. A trial runs one step and times it.

    Once the budget is spent, a heat is one step.
    """
    times: Times = [[] for _ in trials]
    heats = race(times)
    candidate, steps = next(heats)
    try:
        while True:
            steps = steps if sum(map(sum, times)) <= budget_seconds else 1
            candidate, steps = heats.send([trials[candidate]() for _ in range(steps)])
    except StopIteration as finish:
        return finish.value, list(map(statistics.median, times))
