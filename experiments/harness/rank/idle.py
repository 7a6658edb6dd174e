"""Keeps the threads of a job that is not being timed off the cores."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

IDLE_SLACK_NANOSECONDS = 200_000_000


class Threads:
    """The socket threads of one job's Gloo groups, each of which wakes every 10 ms for nothing.

    Linux's timer slack stretches that timeout. It takes a privilege that the testbed's ranks
    have; a cluster's ranks may lack it, but there they do not share their cores.
    """

    def __init__(self) -> None:
        self._ids: set[str] = set()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """The threads that start inside this block are the job's."""
        self._set_slack(0)  # The default.
        before = _socket_threads()
        yield
        after = _socket_threads()
        self._ids = (self._ids & after) | (after - before)
        self._set_slack(IDLE_SLACK_NANOSECONDS)

    def _set_slack(self, nanoseconds: int) -> None:
        for thread in self._ids:
            with contextlib.suppress(OSError):
                Path(f"/proc/{thread}/timerslack_ns").write_text(str(nanoseconds))


def _socket_threads() -> set[str]:
    found = set()
    for folder in Path(f"/proc/{os.getpid()}/task").glob("*"):
        with contextlib.suppress(OSError):
            if (folder / "comm").read_text() == "gloo_tcp_loop\n":
                found.add(folder.name)
    return found
