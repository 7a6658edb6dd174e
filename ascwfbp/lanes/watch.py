"""Waits for an operation until its deadline, and then says who is missing."""

from __future__ import annotations

import threading
import time
import warnings
import weakref
from typing import Any, Protocol

from ascwfbp.base.deadlines import in_background
from ascwfbp.lanes import cleanup
from ascwfbp.lanes.lane import Work
from ascwfbp.lanes.roll_call import BEAT_SECONDS, SILENCE_SECONDS, RollCall

WARN_SECONDS = 60.0
LISTEN_SECONDS = SILENCE_SECONDS + 2 * BEAT_SECONDS

_overseeing: weakref.WeakSet[Watch] = weakref.WeakSet()


class Overseen(Protocol):
    """A lane whose operations can be stuck on a GPU."""

    launches: int

    def oldest(self) -> Any: ...

    def abort(self) -> None: ...


class Watch:
    """A job's lanes share one with those among some of its ranks, so all fail together."""

    def __init__(self, rank: int, timeout: float) -> None:
        self.rank, self.timeout = rank, timeout
        self.roll_call: RollCall | None = None  # None again once the lanes are closed.
        self.failure = ""
        self._waiting: set[int] = set()
        self._overseen: list[weakref.ref[Overseen]] = []

    def until_done(self, work: Work, what: str) -> str:
        """Returns why the operation did not finish, or nothing if it did."""
        began, thread = time.monotonic(), threading.get_ident()
        self._waiting.add(thread)
        try:
            return self._wait(work, what, began)
        except RuntimeError as error:
            return self._explain(str(error), began)
        finally:
            self._waiting.discard(thread)

    def oversee(self, lane: Overseen) -> None:
        """Keep this lane's deadlines even while nobody waits here.

        A kernel that waits for a lost rank also stops whatever synchronizes its GPU, such as
        `torch.cuda.synchronize()` or freeing memory. Only an abort from another thread ends that.
        """
        self._overseen = [*(alive for alive in self._overseen if alive()), weakref.ref(lane)]
        if self not in _overseeing:
            _overseeing.add(self)
            in_background(self._oversee)

    def abort(self) -> None:
        for lane in self._lanes():
            lane.abort()

    def others_launches(self) -> int:
        """Grows with each launch on an NCCL lane of another watch."""
        watches = [watch for watch in list(_overseeing) if watch is not self]
        return sum(lane.launches for watch in watches for lane in watch._lanes())

    def _lanes(self) -> list[Overseen]:
        return [lane for alive in self._overseen if (lane := alive()) is not None]

    def _oversee(self) -> None:
        while (roll_call := self.roll_call) is not None and not self.failure:
            if reason := self._look_at_oldest():
                self.failure = f"An NCCL operation failed on rank {self.rank}. {reason}"
                cleanup.set_failed(True)
                roll_call.announce(reason)
                self.abort()
            time.sleep(BEAT_SECONDS)

    def _look_at_oldest(self) -> str:
        works = [work for lane in self._lanes() if (work := lane.oldest()) is not None]
        if self._waiting or not works:
            return ""
        if error := next(filter(None, (work.error() for work in works)), ""):
            reason = self._explain(error, time.monotonic())
        else:
            waited = time.monotonic() - min(work.launched for work in works)
            reason = self._look(waited) if waited > 2 * BEAT_SECONDS else ""
        return "" if self._waiting or self.failure else reason

    def _wait(self, work: Work, what: str, began: float) -> str:
        warn_at = min(WARN_SECONDS, self.timeout / 2)
        while not work.wait(BEAT_SECONDS):
            waited = time.monotonic() - began
            if reason := self._look(waited):
                return reason
            if waited > max(warn_at, LISTEN_SECONDS) and (roll_call := self.roll_call):
                warn_at = 2 * waited
                warnings.warn(
                    f"{what} has waited {waited:.0f} s on rank {self.rank}, and gives up at "
                    f"{self.timeout:g} s. {roll_call.missing()}",
                    stacklevel=3,
                )
        return ""

    def _look(self, waited: float) -> str:
        """Answer the roll call. Returns why to give up, if it is time to."""
        if (roll_call := self.roll_call) is None or self.failure:
            return self.failure
        roll_call.beat(listen=waited > min(WARN_SECONDS, self.timeout / 2) - LISTEN_SECONDS)
        if roll_call.verdict:
            return roll_call.verdict
        if waited + 2 * BEAT_SECONDS >= self.timeout:  # Leaves time to tell the others.
            return f"No answer within timeout={self.timeout:g} s. {roll_call.missing()}"
        return ""

    def _explain(self, error: str, began: float) -> str:
        """A broken connection may be to a rank that only gave up first, so ask who is missing."""
        if (roll_call := self.roll_call) is None or self.failure:
            return self.failure
        deadline = min(began + self.timeout - 2 * BEAT_SECONDS, time.monotonic() + LISTEN_SECONDS)
        while time.monotonic() < deadline:
            roll_call.beat(listen=True)
            if roll_call.verdict:
                return roll_call.verdict
            time.sleep(BEAT_SECONDS / 2)
        return f"A connection broke. {roll_call.missing()} ({error.splitlines()[0][:200]})"
