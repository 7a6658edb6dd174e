"""Tells why a job is as slow as it is, from what it has measured about itself."""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path

from ascwfbp.base import log
from ascwfbp.base.files import write_whole
from ascwfbp.base.outputs import check_output
from ascwfbp.profiler.observation import Observation
from ascwfbp.report import page, perfetto, sections, text
from ascwfbp.report.advice import advise
from ascwfbp.report.diagnosis import diagnose
from ascwfbp.report.tracks import charts
from ascwfbp.report.what_if import Job

__all__ = ["Report", "is_asked", "save_if_asked"]

VARIABLE = "ASCWFBP_REPORT"


class Report:
    """Print it, or save it as a page or a trace.

    `cause` is "link", "rank" or "compute", or "unknown" if the job waits for longer than its
    profile explains. Each of `advice` has a `name`, a simulated `gain` and a `text`.
    """

    def __init__(self, observation: Observation) -> None:
        job = Job(observation.schedule, observation.workload, observation.network)
        found = diagnose(observation, job)
        self.cause = found.cause
        self.slowest_rank = found.slowest_rank
        self.settled = observation.settled
        self.step_seconds = found.step_seconds
        self.compute_seconds = found.compute_seconds
        self.exposed_seconds = found.exposed_seconds
        self.hidden_seconds = found.hidden_seconds
        self.workload, self.network = job.workload, job.network
        self.advice = advise(observation, job, found)
        self._sections = [
            sections.verdict(observation, found),
            *sections.details(observation, job, found, self.advice),
        ]
        self._parts = sections.parts(found)
        self._charts = charts(observation, job)

    def __repr__(self) -> str:
        return text.render(self._sections)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no network and no scripts."""
        _write(path, page.render(self._sections, self._parts, self._charts))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the predicted and the measured step for Perfetto, with a track for each lane."""
        _write(path, perfetto.render(self._charts))


def is_asked() -> bool:
    return bool(os.environ.get(VARIABLE))


def save_if_asked(observation: Observation, number: int = 0) -> None:
    """Write the page and the trace where ASCWFBP_REPORT says. A failure is only a warning.

    `number` counts the job's optimizers from 0, and keeps their files apart.
    """
    if not is_asked():
        return
    asked = os.environ[VARIABLE]
    try:
        path = Path(asked).expanduser()
        if path.suffix.lower() not in (".html", ".htm"):
            path /= "report.html"
        if number:
            path = path.with_stem(f"{path.stem}-{number + 1}")
        trace = path.with_suffix(".trace.json")
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        check_output(path, VARIABLE, "report")
        check_output(trace, VARIABLE, "trace")
        report = Report(observation)
        report.save_html(path)
        report.save_trace(trace)
        log.say(f"{report._sections[0].title}. See {path} and {trace}")
    except Exception as error:
        # Under -W error too, or with standard error closed, training matters more.
        with contextlib.suppress(Warning, ValueError):
            warnings.warn(
                f"ascwfbp could not write its report ({error}). {VARIABLE} is {asked!r}, and "
                "should name a folder or an .html file that can be written.",
                stacklevel=2,
            )


def _write(path: str | os.PathLike[str], content: str) -> None:
    Path(path).resolve().parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content.encode())
