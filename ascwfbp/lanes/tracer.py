"""Notes when one step's operations are issued, and when they finish."""

from __future__ import annotations

import queue
import time
from dataclasses import dataclass

from ascwfbp.base.deadlines import in_background
from ascwfbp.compat.devices import Clock, Mark
from ascwfbp.lanes.lane import Work

POLL_SECONDS = 0.001
PATIENCE_SECONDS = 60.0


@dataclass
class Operation:
    key: tuple[str, int]
    issued: Mark
    ended: float = 0.0  # By `time.perf_counter`.


class Tracer:
    """The libraries do not say when an operation ended, so a thread polls while any is running."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.operations: list[Operation] = []
        self._new: queue.SimpleQueue[tuple[Operation, Work] | None] = queue.SimpleQueue()
        self._abandoned = False
        self.finished = in_background(self._follow)

    def issued(self, key: tuple[str, int], work: Work) -> None:
        self.operations.append(Operation(key, self.clock.now()))
        self._new.put((self.operations[-1], work))

    def end(self, abandon: bool = False) -> None:
        """Nothing more is issued. What is running is followed to its end, unless abandoned."""
        self._abandoned = abandon
        self._new.put(None)

    def _follow(self) -> None:
        running: list[tuple[Operation, Work]] = []
        more = True
        while (more or running) and not self._abandoned:
            try:
                news = self._new.get(timeout=POLL_SECONDS if running else PATIENCE_SECONDS)
                more = more and news is not None
                running += [news] if news else []
            except queue.Empty:
                pass
            for operation, work in running:
                operation.ended = time.perf_counter() if work.is_done() else 0.0
            running = [pair for pair in running if not pair[0].ended]
