"""Times this rank's steps for as long as the job runs, and traces one when asked."""

from __future__ import annotations

import statistics
import time
from collections import deque

from ascwfbp.lanes import Lanes
from ascwfbp.lanes.tracer import Tracer
from ascwfbp.profiler.observation import Trace
from ascwfbp.solver import Schedule, Span

KEPT_STEPS = 50


class Meter:
    """A step runs from the close of one round to the close of the next, less any planning."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._steps: deque[tuple[float, float]] = deque(maxlen=KEPT_STEPS)
        self._to_trace: Schedule | None = None
        self._traced: _TracedStep | None = None
        self.restart()

    @property
    def is_tracing(self) -> bool:
        return self._to_trace is not None or self._lanes.tracer is not None

    def restart(self) -> None:
        self._began, self._waited = time.perf_counter(), self._lanes.waited_seconds

    def round_ended(self) -> None:
        waited = self._lanes.waited_seconds - self._waited
        self._steps.append((time.perf_counter() - self._began, waited))

    def latest(self, count: int) -> list[float]:
        return [seconds for seconds, _ in self._steps][-count:]

    def typical(self, count: int) -> tuple[float, float]:
        """The median of the latest steps, and of their waits."""
        seconds, waits = zip(*list(self._steps)[-count:], strict=True)
        return statistics.median(seconds), statistics.median(waits)

    def trace_next(self, schedule: Schedule) -> None:
        self._to_trace = schedule

    def gradient_ready(self) -> None:
        if self._lanes.tracer is not None and self._traced is not None:
            self._traced.arrivals.append(time.perf_counter())

    def update_ended(self) -> None:
        if self._lanes.tracer is not None and self._traced is not None:
            self._traced.ended = time.perf_counter()
        self._lanes.end_trace()
        if self._to_trace is not None:
            self._traced, self._to_trace = _TracedStep(self._to_trace), None
            self._lanes.tracer = self._traced.tracer

    def trace(self, schedule: Schedule) -> Trace | None:
        traced = self._traced
        if traced is None or traced.schedule.transfers != schedule.transfers:
            return None
        return traced.result()


class _TracedStep:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.tracer = schedule, Tracer()
        self.began, self.ended = time.perf_counter(), 0.0
        self.arrivals: list[float] = []

    def result(self) -> Trace | None:
        if not (self.ended and self.arrivals and all(op.ended for op in self.tracer.operations)):
            return None
        transfers, began = self._spans("transfer"), self.began
        if len(transfers) != len(self.schedule.transfers):
            return None
        return Trace(
            backward_start_seconds=self.arrivals[0] - began,
            backward_end_seconds=self.arrivals[-1] - began,
            step_seconds=self.ended - began,
            transfers=transfers,
            gathers=self._spans("gather"),
            waits=tuple((start - began, end - began) for start, end in self.tracer.waits),
        )

    def _spans(self, kind: str) -> tuple[Span, ...]:
        """An operation starts once it is issued and the one before it on its lane has ended."""
        spans: dict[int, Span] = {}
        free = [0.0] * self.schedule.lanes
        for operation in self.tracer.operations:
            if operation.key[0] == kind and operation.key[1] < len(self.schedule.transfers):
                number = operation.key[1]
                lane = self.schedule.transfers[number].lane
                issued, ended = operation.issued - self.began, operation.ended - self.began
                first = spans.get(number, Span(issued, min(max(issued, free[lane]), ended), ended))
                spans[number] = Span(first.ready_seconds, first.start_seconds, ended)
                free[lane] = ended
        return tuple(spans[number] for number in sorted(spans))
