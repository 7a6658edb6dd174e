"""The simulated training thread, from the end of one backward to the start of the next."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, order=True)
class Arrival:
    """A result that the thread must take in before it passes `due_seconds` of the forward."""

    IN_STEP: ClassVar[float] = -1.0

    due_seconds: float
    end_seconds: float
    update_seconds: float


class TrainingThread:
    def __init__(self, now: float, busy_speed: float = 1.0) -> None:
        """It works at `busy_speed` until `busy_until`, since the link's traffic shares its core."""
        self.now, self.busy_until, self._busy_speed = now, now, busy_speed
        self.waits: list[tuple[float, float]] = []
        self._travelling: deque[Arrival] = deque()
        self._arrived: list[Arrival] = []
        self._by_need: deque[Arrival] = deque()
        self._updated: set[int] = set()

    def work(self, seconds: float) -> float:
        slowed = min(max(self.busy_until - self.now, 0.0), seconds / self._busy_speed)
        self.now += seconds + slowed * (1 - self._busy_speed)
        return self.now

    def wait_until(self, seconds: float) -> None:
        if seconds > self.now:
            self.waits.append((self.now, seconds))
            self.now = seconds

    def expect(self, arrivals: list[Arrival]) -> None:
        self._travelling = deque(sorted(arrivals, key=lambda arrival: arrival.end_seconds))
        self._by_need = deque(sorted(arrivals))
        self.busy_until = max((arrival.end_seconds for arrival in arrivals), default=self.now)

    def finish_due(self, seconds: float) -> None:
        """Take in all that is due by then. While that blocks, update what else has arrived."""
        while self._by_need and self._by_need[0].due_seconds <= seconds:
            needed = self._by_need.popleft()
            while id(needed) not in self._updated:
                if not self._arrived:
                    self.wait_until(self._travelling[0].end_seconds)
                while self._travelling and self._travelling[0].end_seconds <= self.now:
                    heapq.heappush(self._arrived, self._travelling.popleft())
                arrival = heapq.heappop(self._arrived)
                self.work(arrival.update_seconds)
                self._updated.add(id(arrival))

    def forward(self, seconds: float) -> None:
        done = 0.0
        while self._by_need:
            due = self._by_need[0].due_seconds
            self.work(due - done)
            self.finish_due(due)
            done = due
        self.work(seconds - done)
