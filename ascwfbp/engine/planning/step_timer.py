"""Times this rank's steps for as long as the job runs, and traces one when asked."""

from __future__ import annotations

import statistics
import time
from collections import deque

import torch

from ascwfbp.compat.devices import Clock, Mark
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.tracer import Tracer
from ascwfbp.profiler.observation import Trace
from ascwfbp.solver import Schedule, Span

KEPT_STEPS = 50


class StepTimer:
    """A step runs from the close of one round to the close of the next, less any planning.

    On a GPU its ends are events, which are read only when someone asks for times.
    """

    def __init__(self, lanes: Lanes, device: torch.device) -> None:
        self._lanes, self._device = lanes, device
        self._steps: deque[tuple[Clock, Mark, Mark]] = deque(maxlen=KEPT_STEPS)
        self._to_trace: Schedule | None = None
        self._traced: _TracedStep | None = None
        self.restart()

    @property
    def is_tracing(self) -> bool:
        return self._to_trace is not None or self._lanes.tracer is not None

    def restart(self) -> None:
        self._clock = self._lanes.clocks["step"] = Clock(self._device)
        self._began = self._clock.now()

    def round_ended(self) -> None:
        self._steps.append((self._clock, self._began, self._clock.now()))

    def latest(self, count: int) -> list[float]:
        return [clock.elapsed(*marks) for clock, *marks in list(self._steps)[-count:]]

    def earlier(self, count: int) -> float:
        """The median of the latest steps but the last, which a GPU may not have finished."""
        steps = list(self._steps)[-count:-1]
        return statistics.median(clock.elapsed(*marks) for clock, *marks in steps)

    def typical(self, count: int) -> tuple[float, float]:
        """The median of the latest steps, and of their waits."""
        steps = list(self._steps)[-count:]
        waits = [max(clock.elapsed(*marks) - clock.between(*marks), 0) for clock, *marks in steps]
        return statistics.median(self.latest(count)), statistics.median(waits)

    def trace_next(self, schedule: Schedule) -> None:
        self._to_trace = schedule

    def gradient_ready(self) -> None:
        if self._lanes.tracer is not None and self._traced is not None:
            self._traced.arrivals.append(self._traced.clock.now())

    def update_ended(self) -> None:
        lanes = self._lanes
        if lanes.tracer is not None and self._traced is not None:
            self._traced.ended = lanes.clocks.pop("trace").now()
        lanes.end_trace()
        if self._to_trace is not None:
            self._traced, self._to_trace = _TracedStep(self._to_trace, self._device), None
            lanes.tracer, lanes.clocks["trace"] = self._traced.tracer, self._traced.clock

    def trace(self, schedule: Schedule) -> Trace | None:
        traced = self._traced
        if traced is None or traced.schedule.transfers != schedule.transfers:
            return None
        return traced.result()


class _TracedStep:
    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.schedule, self.clock = schedule, Clock(device)
        self.tracer, self.began = Tracer(self.clock), self.clock.now()
        self._since(self.began)  # That waits for a GPU, whose events then share the host's zero.
        self._began_on_host = time.perf_counter()
        self.ended: Mark | None = None
        self.arrivals: list[Mark] = []

    def result(self) -> Trace | None:
        if not (self.ended and self.arrivals and all(op.ended for op in self.tracer.operations)):
            return None
        transfers, gathers = self._spans("transfer"), self._spans("gather")
        numbers = range(len(self.schedule.transfers))
        if len(transfers) != len(numbers):
            return None
        return Trace(
            backward_start_seconds=self._since(self.arrivals[0]),
            backward_end_seconds=self._since(self.arrivals[-1]),
            step_seconds=self._since(self.ended),
            transfers=tuple(transfers[number] for number in numbers),
            gathers=tuple(gathers.get(number, Span(0, 0, 0)) for number in numbers if gathers),
            waits=tuple(self.clock.pauses(self.began)),
        )

    def _since(self, mark: Mark) -> float:
        return self.clock.elapsed(self.began, mark)

    def _spans(self, kind: str) -> dict[int, Span]:
        """An operation starts once it is issued and the one before it on its lane has ended."""
        spans: dict[int, Span] = {}
        free = [0.0] * self.schedule.lanes
        for operation in self.tracer.operations:
            if operation.key[0] == kind and operation.key[1] < len(self.schedule.transfers):
                number = operation.key[1]
                lane, issued = self.schedule.transfers[number].lane, self._since(operation.issued)
                ended = max(operation.ended - self._began_on_host, issued)
                first = spans.get(number, Span(issued, min(max(issued, free[lane]), ended), ended))
                spans[number] = Span(first.ready_seconds, first.start_seconds, ended)
                free[lane] = ended
        return spans
