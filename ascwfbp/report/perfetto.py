"""A report's timelines in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import json
from typing import Any

from ascwfbp.report.tracks import Chart

VERSION = 1


def render(charts: list[Chart]) -> str:
    """A process for each chart, and in it a thread for each track."""
    events: list[dict[str, Any]] = []
    thread = len(charts)  # A thread that shares a process's number would be its main thread.
    for process, chart in enumerate(charts, start=1):
        title = {"name": chart.title}
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": title})
        for name, bars in chart.tracks.items():
            thread += 1
            place = {"pid": process, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            for bar in bars:
                # Whole microseconds: bars that overlap by a rounding error would be dropped.
                start, end = round(bar.start_seconds * 1e6), round(bar.end_seconds * 1e6)
                event = {"ph": "X", "name": bar.label, "cat": bar.kind, **place}
                details = {"holds": bar.detail} if bar.detail else {}
                events.append({**event, "ts": start, "dur": end - start, "args": details})
    about = {"kind": "ascwfbp trace", "version": VERSION}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}) + "\n"
