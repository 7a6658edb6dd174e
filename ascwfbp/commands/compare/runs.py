"""One run of the user's command, which ends when its ranks have been held."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascwfbp import startup
from ascwfbp.commands.processes import CommandError, end_tree
from ascwfbp.startup.saves import JOURNAL, read_journal

GRACE_SECONDS = 1.5  # For ranks on other hosts to end the same step.
SHOWN_CHARACTERS = 3000


@dataclass(frozen=True)
class Run:
    """What `startup.probe` recorded in one rank."""

    rank: int
    ranks: int
    seconds: list[float]  # From the end of each step to the end of the next.
    losses: list[float]
    tuning: list[bool]
    wrappers: list[bool]  # For each of ours, whether it left the job to torch.
    has_optimizer: bool
    held_for: str | None  # What it was about to do. Empty after the last step. None if it ended.


class Runner:
    def __init__(self, command: list[str], scratch: Path, steps: int, seconds: float) -> None:
        self._command, self._scratch, self._steps, self._seconds = command, scratch, steps, seconds
        (scratch / JOURNAL).touch()
        self._began = (scratch / JOURNAL).stat().st_mtime  # By the clock that dates files.

    def written(self) -> list[str]:
        return sorted(path for path in read_journal(self._scratch) if os.path.isfile(path))

    def run(self, options: dict[str, Any] | None) -> Run:
        """On torch's DDP if there are no options."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        probe = {"folder": str(folder), "scratch": str(self._scratch)}
        request = {**probe, "steps": self._steps, "began": self._began}
        environment = startup.environment(options=options, probe=request)
        with (folder / "log").open("wb") as log:
            child = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**environment, "TMPDIR": str(self._scratch), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C must not run the script's handlers.
            )
        try:
            problem = self._await(child, folder)
        finally:
            end_tree(child)
        if not problem and not _runs_in(folder):
            problem = (
                "The job took no step of a torch optimizer that could be seen. Its ranks must use "
                "this Python, and get PYTHONPATH, ASCWFBP_STARTUP and a TMPDIR that they share"
            )
        if problem:
            output = (folder / "log").read_text(errors="replace")[-SHOWN_CHARACTERS:]
            raise CommandError(f"{problem}. Its output ended with:\n{output.rstrip()}")
        runs = _runs_in(folder)
        first = min(runs, key=lambda run: (not run.seconds, run.rank))
        reasons = [run.held_for for run in runs if run.held_for]
        return Run(**{**vars(first), "held_for": reasons[0] if reasons else first.held_for})

    def _await(self, child: subprocess.Popen[bytes], folder: Path) -> str:
        """Returns what went wrong."""
        deadline = time.monotonic() + self._seconds
        while True:
            status = child.poll()
            if any(run.held_for is not None for run in _runs_in(folder)):
                time.sleep(GRACE_SECONDS)
                return ""
            if status is not None:
                return f"The job failed with status {status}" if status else ""
            if time.monotonic() > deadline:
                return f"The job took over {self._seconds:g} s. Raise --seconds, or lower --steps"
            time.sleep(0.25)


def _runs_in(folder: Path) -> list[Run]:
    return [Run(**json.loads(path.read_bytes())) for path in folder.glob("[0-9]*.json")]
