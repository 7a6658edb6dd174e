"""Waits for an operation until its deadline, and then says who is missing."""

from __future__ import annotations

import time
import warnings

from ascwfbp.lanes.lane import Work
from ascwfbp.lanes.roll_call import BEAT_SECONDS, SILENCE_SECONDS, RollCall

WARN_SECONDS = 60.0
LISTEN_SECONDS = SILENCE_SECONDS + 2 * BEAT_SECONDS


class Watch:
    """A job's lanes share one with those among some of its ranks, so all fail together."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.roll_call: RollCall | None = None  # None again once the lanes are closed.
        self.failure = ""

    def until_done(self, work: Work, what: str) -> str:
        """Returns why the operation did not finish, or nothing if it did."""
        began = time.monotonic()
        try:
            return self._wait(work, what, began)
        except RuntimeError as error:
            return self._explain(error, began + self.timeout - 2 * BEAT_SECONDS)

    def _wait(self, work: Work, what: str, began: float) -> str:
        warn_at = min(WARN_SECONDS, self.timeout / 2)
        while not work.wait(BEAT_SECONDS):
            if (roll_call := self.roll_call) is None:
                return self.failure
            waited = time.monotonic() - began
            roll_call.beat(listen=waited > min(warn_at, self.timeout) - LISTEN_SECONDS)
            if roll_call.verdict:
                return roll_call.verdict
            if waited + 2 * BEAT_SECONDS >= self.timeout:  # Leaves time to tell the others.
                return f"No answer within timeout={self.timeout:g} s. {roll_call.missing()}"
            if waited > max(warn_at, LISTEN_SECONDS):
                warn_at = 2 * waited
                warnings.warn(
                    f"{what} has waited {waited:.0f} s on rank {self.rank}, and gives up at "
                    f"{self.timeout:g} s. {roll_call.missing()}",
                    stacklevel=3,
                )
        return ""

    def _explain(self, error: RuntimeError, deadline: float) -> str:
        """A broken connection may be to a rank that only gave up first, so ask who is missing."""
        if (roll_call := self.roll_call) is None:
            return self.failure
        deadline = min(deadline, time.monotonic() + LISTEN_SECONDS)
        while time.monotonic() < deadline:
            roll_call.beat(listen=True)
            if roll_call.verdict:
                return roll_call.verdict
            time.sleep(BEAT_SECONDS / 2)
        return f"A connection broke. {roll_call.missing()} ({str(error).splitlines()[0][:200]})"
