"""One step as bars on tracks, predicted and measured. The page and the trace both draw these."""

from __future__ import annotations

from dataclasses import dataclass

from ascwfbp.base.text import count_text, size_text
from ascwfbp.profiler.observation import Observation, Trace
from ascwfbp.report.what_if import Job
from ascwfbp.report.words import plain
from ascwfbp.solver import Schedule, Timeline


@dataclass(frozen=True)
class Bar:
    kind: str
    start_seconds: float
    end_seconds: float
    label: str
    detail: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    step_seconds: float
    tracks: dict[str, list[Bar]]


def charts(observation: Observation, job: Job) -> list[Chart]:
    found = [_chart("Predicted (simulated)", job.schedule, job.timeline)]
    if observation.trace is not None:
        found.append(_chart("Measured (one step)", job.schedule, observation.trace))
    return found


def _chart(title: str, schedule: Schedule, trace: Trace | Timeline) -> Chart:
    tracks = {"compute": _compute(trace)}
    tracks |= {f"lane {lane}": [] for lane in range(schedule.lanes)}
    for kind, spans in (("transfer", trace.transfers), ("gather", trace.gathers)):
        for number, (transfer, span) in enumerate(zip(schedule.transfers, spans, strict=False)):
            if kind == "gather" and span.start_seconds == span.end_seconds:
                continue
            names = transfer.tensors
            ends = " .. ".join(map(plain, dict.fromkeys((names[0], names[-1]))))
            detail = f"{count_text(len(names), 'gradient')}, {size_text(transfer.bytes)}: {ends}"
            if transfer.sent_bytes is not None:
                detail += f", as {size_text(transfer.sent_bytes)} of rows"
            if transfer.wire is not None:
                detail += f", {transfer.wire}"
            label = f"{'group' if kind == 'transfer' else 'gather'} {number}"
            bar = Bar(kind, span.start_seconds, span.end_seconds, label, detail)
            tracks[f"lane {transfer.lane}"].append(bar)
    tracks = {name: _in_turn(bars) for name, bars in tracks.items()}
    return Chart(title, trace.step_seconds, tracks)


def _compute(trace: Trace | Timeline) -> list[Bar]:
    """The three phases, cut wherever the training thread waited."""
    phases = (
        ("forward", 0.0, trace.backward_start_seconds),
        ("backward", trace.backward_start_seconds, trace.backward_end_seconds),
        ("update", trace.backward_end_seconds, trace.step_seconds),
    )
    waits = sorted(trace.waits)
    bars = [Bar("wait", start, end, "wait") for start, end in waits]
    for phase, reached, stop in phases:
        for start, end in [*waits, (stop, stop)]:
            bars.append(Bar(phase, reached, min(start, stop), phase))
            reached = max(reached, end)
    return [bar for bar in bars if bar.end_seconds > bar.start_seconds]


def _in_turn(bars: list[Bar]) -> list[Bar]:
    """A lane carries one message at a time, so one that was queued begins when the last ends."""
    reached, result = 0.0, []
    for bar in sorted(bars, key=lambda bar: (bar.end_seconds, bar.start_seconds)):
        start = max(bar.start_seconds, reached)
        reached = max(bar.end_seconds, start)
        result.append(Bar(bar.kind, start, reached, bar.label, bar.detail))
    return result
