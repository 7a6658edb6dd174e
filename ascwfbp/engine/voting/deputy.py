"""Answers a rank that looks at `.grad`, for a rank that is waiting for it somewhere else.

If rank 0 alone logs a norm while the others are in an all-reduce of the script's, each side would
wait for the other. So a thread on each rank notices, and votes in its script's place.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from typing import Protocol

from ascwfbp.engine.voting.standing import Standing
from ascwfbp.lanes import Lanes

PERIOD_SECONDS, ALERT_PERIOD_SECONDS = 0.05, 0.005
PATIENCE_SECONDS = 2.0
COLLECTIVES = ("horovod.", "torch.distributed.")
OUR_WAITS = ("ascwfbp.lanes", "ascwfbp.base.deadlines")


class Voter(Protocol):
    votes: int
    standing: Standing

    def vote_by_deputy(self, number: int) -> None: ...


class Deputy:
    """A rank that is merely slow must not be answered for, as its passes may not be over.

    Nor may it have another optimizer's mean yet, which the caller has in a `.grad` that both share.
    """

    def __init__(self, voter: Voter, lanes: Lanes) -> None:
        self.voting = False
        self.call: int | None = None  # The vote in which this rank's look is waiting.
        self._script, self._period = threading.get_ident(), PERIOD_SECONDS
        self._voter, self._lanes = weakref.ref(voter), lanes
        self._store = lanes.store_for("deputy")
        self._stop = threading.Event()
        self._place: object = None
        self._since = 0.0
        self._called = -1
        with contextlib.suppress(RuntimeError):  # From Python 3.12, no thread starts during exit.
            threading.Thread(target=self._serve, name="ascwfbp deputy", daemon=True).start()

    def script_votes(self) -> None:
        self._script, self.voting = threading.get_ident(), True

    def was_needed(self) -> None:
        self._period = ALERT_PERIOD_SECONDS

    def close(self) -> None:
        self._stop.set()

    def _serve(self) -> None:
        with contextlib.suppress(RuntimeError):  # The lanes or the store have gone.
            while not self._stop.wait(self._period):
                self._lanes.check()
                self._look_around()

    def _look_around(self) -> None:
        voter, frame = self._voter(), sys._current_frames().get(self._script)
        if voter is None or frame is None:
            return
        module, number = frame.f_globals.get("__name__", ""), voter.votes
        in_collective = module.startswith(COLLECTIVES)
        waiting = in_collective or module.startswith(OUR_WAITS)
        turns = voter.standing.shared_turns
        place = (number, turns, self.voting or waiting or (id(frame), frame.f_lasti))
        del frame  # It would keep the script's tensors alive.
        if place != self._place:
            self._place, self._since = place, time.monotonic()
        elif self.call == number and self._called != number:
            self._called = number
            self._store.set("look", f"{number} {turns} {voter.standing.passes}")
        elif not self.voting:
            stuck = time.monotonic() - self._since > PATIENCE_SECONDS
            # Asking is kept rare: once rank 0 has ended, torch prints a stack trace for it.
            likely = voter.standing.has_news() or self._period == ALERT_PERIOD_SECONDS
            asks = (waiting and likely) or (stuck and (in_collective or voter.standing.has_news()))
            if asks and self._store.check(["look"]):
                *called, passes = map(int, self._store.get("look").split())
                if called == [number, turns] and (
                    voter.standing.passes >= passes or (in_collective and stuck)
                ):
                    voter.vote_by_deputy(number)
