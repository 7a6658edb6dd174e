"""A testbed whose ranks stay up and run one trial after another, since a launch costs seconds."""

from __future__ import annotations

import contextlib
import json
import math
import select
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from experiments.trials import Outcome, Trial
from experiments.workloads import RATE

ROOT = Path(__file__).resolve().parent.parent
WAIT_SECONDS = 180
SECONDS_PER_STEP = 10


class TrialError(Exception):
    """The ranks failed, hung or disagreed."""


class RankEnded(TrialError):
    """A rank's process is gone."""


class Cluster:
    def __init__(self, hosts: int, launcher: str) -> None:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            # A socket in the file system reaches every network namespace, and uses no shaped link.
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(str(folder / "driver"))
            server.listen(hosts)
            self._testbed = subprocess.Popen(
                [
                    *(sys.executable, "-m", "ascwfbp", "testbed", "--hosts", str(hosts)),
                    *("--rate", RATE, "--launcher", launcher, "--"),
                    *(sys.executable, "-m", "experiments.worker", str(folder / "driver")),
                ],
                cwd=ROOT,
                stdout=2,  # Standard output is for the table.
            )
            stack.callback(self._end_testbed)
            self._ranks = []
            deadline = time.monotonic() + WAIT_SECONDS
            for _ in range(hosts):
                self._wait_for(server, deadline, "the launch")
                self._ranks.append(stack.enter_context(server.accept()[0]))
                self._ranks[-1].settimeout(WAIT_SECONDS)
            self._resources = stack.pop_all()

    def run(self, trial: Trial) -> Outcome:
        """The outcome on the slowest rank."""
        what = f"{trial.peer} on {trial.model}"
        deadline = time.monotonic() + WAIT_SECONDS + SECONDS_PER_STEP * trial.steps
        for rank in self._ranks:
            rank.sendall(json.dumps(asdict(trial)).encode() + b"\n")
        outcomes = []
        for rank in self._ranks:
            self._wait_for(rank, deadline, what)
            with rank.makefile() as replies:
                reply = replies.readline()
            if not reply:
                raise RankEnded(f"a rank ended during {what}")
            outcomes.append(Outcome(**json.loads(reply)))
        sums = [outcome.weight_sum for outcome in outcomes]
        if trial.peer != "alone" and not all(math.isclose(total, sums[0]) for total in sums):
            raise TrialError(f"the ranks' weights differ after {what}: their sums are {sums}")
        return max(outcomes, key=lambda outcome: outcome.step_seconds)

    def close(self) -> None:
        self._resources.close()

    def _wait_for(self, source: socket.socket, deadline: float, what: str) -> None:
        while not select.select([source], [], [], 1.0)[0]:
            if self._testbed.poll() is not None:
                status = self._testbed.returncode
                raise RankEnded(f"the testbed ended with status {status} during {what}")
            if time.monotonic() > deadline:
                raise TrialError(f"{what} took too long")

    def _end_testbed(self) -> None:
        """Idle ranks leave when their sockets close, and a failed one gets time to say why."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._testbed.wait(timeout=10)
        finally:
            self._testbed.kill()  # The testbed cleans up even after this.
            self._testbed.wait(timeout=30)
