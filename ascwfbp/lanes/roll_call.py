"""Finds out which rank the others are waiting for.

A rank that has waited for a moment bumps its counter in rank 0's store, so a counter that
stands still marks the rank that is missing. The first rank to give up writes down why, and the
others repeat it. Nothing is sent while training runs normally.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures

import torch.distributed as dist

from ascwfbp.base.deadlines import in_background, poll
from ascwfbp.base.errors import name_ranks

BEAT_SECONDS = 0.2
SILENCE_SECONDS = 1.0
LEFT = "left"
UNEVEN_DATA = (
    "If a rank skipped a step for its own loss, decide from the gradients' norm, which all ranks "
    "share. If instead ranks have different numbers of batches, end the loop with ascwfbp.join(), "
    "or for a model in DistributedDataParallel put it inside `with model.join():`."
)


class RollCall:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank = store, rank
        self._keys = [f"beat/{other}" for other in range(size)]
        self._beats = 0
        self._heard: dict[int, tuple[bytes, float]] = {}
        self._answered = time.monotonic()
        self._request: futures.Future[object] | None = None
        self.verdict = ""

    def assemble(self, seconds: float) -> list[int]:
        """Wait for every rank to reach the store. Returns those that did not."""
        self._store.compare_set("verdict", "", "-")
        self._store.set(self._keys[self._rank], "0")
        poll(lambda: self._store.check(self._keys), seconds)
        return [rank for rank, key in enumerate(self._keys) if not self._store.check([key])]

    def beat(self, listen: bool) -> None:
        """Say that this rank is waiting. Listening, which `missing` needs, costs more."""

        def exchange() -> None:
            self._beats += 1
            self._store.set(self._keys[self._rank], str(self._beats))
            verdict, *beats = self._store.multi_get(["verdict", *(self._keys if listen else ())])
            self.verdict = verdict.decode().removeprefix("-")
            self._answered = time.monotonic()
            for rank, beat in enumerate(beats):
                if rank not in self._heard:
                    self._heard[rank] = (beat, 0.0)
                elif self._heard[rank][0] != beat:
                    self._heard[rank] = (beat, self._answered)

        self._send(exchange, 0.05)

    def missing(self) -> str:
        """Who is waited for, in words, after listening for SILENCE_SECONDS."""
        since = time.monotonic() - SILENCE_SECONDS
        if self._answered < since:
            return f"Rank 0 has ended, is frozen or cannot be reached. {UNEVEN_DATA}"
        others = {rank: heard for rank, heard in self._heard.items() if rank != self._rank}
        if left := [rank for rank, (beat, _) in others.items() if beat == LEFT.encode()]:
            return f"Training has ended on {name_ranks(left)}. {UNEVEN_DATA}"
        if silent := [rank for rank, (_, changed) in others.items() if changed < since]:
            return (
                f"No word from {name_ranks(silent)}: busy, frozen, dead or cut off. {UNEVEN_DATA}"
            )
        return (
            "Every rank is waiting. Either they are in different calls, or the network is failing "
            "or too slow for this timeout."
        )

    def announce(self, verdict: str) -> None:
        """Give every waiting rank this reason to stop, unless another rank was first."""
        self._send(lambda: self._store.compare_set("verdict", "-", verdict), 0.1)

    def leave(self) -> None:
        if self._rank != 0:
            self._send(lambda: self._store.set(self._keys[self._rank], LEFT), 0.1)

    def _send(self, call: Callable[[], object], seconds: float) -> None:
        """The store blocks when rank 0 is frozen and raises when it is gone. Neither reaches us."""
        last = self._request
        if last is not None and (not futures.wait([last], 0.02).done or last.exception()):
            return
        self._request = in_background(call)
        futures.wait([self._request], seconds)
