"""Frees lanes without blocking, and makes sure that a failed process ends.

The script's exit handlers may save checkpoints, so they get all the time they need. Only what
follows them, which can wait for a lost rank, runs against a timer.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Protocol

from ascwfbp.base.deadlines import THREAD_NAME, join_threads, poll
from ascwfbp.compat import horovod_support
from ascwfbp.lanes.lane import Releasable

THREAD_SECONDS = 1  # One that asks a frozen rank's store never ends.
SHUTDOWN_SECONDS = 5
TEARDOWN_SECONDS = 30  # Unloading torch alone takes seconds on a busy host.


class Closable(Protocol):
    def close(self, reason: str = "") -> None: ...


_open: weakref.WeakSet[Closable] = weakref.WeakSet()
_busy: list[Releasable] = []
_lingering: list[object] = []
_endings: dict[futures.Future[None], float] = {}
_shutdowns: dict[Callable[[], object], None] = {}
_failed = False


def watch(lanes: Closable) -> None:
    """Close these lanes at exit, before Horovod's shutdown can block on another rank."""
    _open.add(lanes)
    atexit.unregister(_before_handlers)
    atexit.register(_before_handlers)
    if (shutdown := horovod_support.exit_handler()) is not None:
        run_last(shutdown)


def run_last(shutdown: Callable[[], object]) -> None:
    """Call this at exit, once every exit handler has returned and the lanes are closed."""
    atexit.unregister(shutdown)
    _shutdowns[shutdown] = None


def set_failed(failed: bool) -> None:
    global _failed
    _failed = failed


def retire(lanes: list[Releasable], seconds: float = 0) -> None:
    """Free these lanes, and earlier ones whose operations have ended since."""
    _busy.extend(lanes)

    def sweep() -> bool:
        for lane in list(_busy):
            if lane.release() and lane in _busy:
                _busy.remove(lane)
        return not any(lane in _busy for lane in lanes)

    poll(sweep, seconds)


def linger(value: object, seconds: float) -> None:
    """Keep something alive a little longer, even if the process exits meanwhile."""
    _lingering.append(value)
    timer = threading.Timer(seconds, _lingering.remove, [value])
    timer.name, timer.daemon = THREAD_NAME, True
    with contextlib.suppress(RuntimeError):  # From Python 3.12, no thread starts during exit.
        timer.start()


def finish_before_exit(ending: futures.Future[None], seconds: float) -> None:
    """For a thread that may need longer than `join_threads` gives it."""
    _endings[ending] = seconds
    ending.add_done_callback(_endings.pop)


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)  # Python sets it when an exception ends the script.


def _before_handlers() -> None:
    """After an error the other ranks are told at once. Otherwise a handler may use the lanes."""
    if (error := _uncaught()) is not None:
        for lanes in list(_open):
            lanes.close(f"raised {type(error).__name__}: {error}"[:500])


class _AfterHandlers:
    """atexit drops its handlers' arguments after the last handler, whenever that was added."""

    def __del__(self) -> None:
        if not (_open or _busy or _shutdowns or _endings or _lingering or _failed):
            return join_threads(THREAD_SECONDS)
        _limit(TEARDOWN_SECONDS)
        for lanes in list(_open):
            lanes.close()
        retire([])
        poll(lambda: not _endings, max(list(_endings.values()), default=0))
        join_threads(THREAD_SECONDS)
        _leak(_busy)
        for shutdown in reversed(_shutdowns):
            _limit(SHUTDOWN_SECONDS)
            shutdown()
        _limit(TEARDOWN_SECONDS)


def _limit(seconds: float) -> None:
    """After a failure, end with status 1 in so many seconds. This timer needs no GIL."""
    if _uncaught() is None and not _failed:
        return
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):  # It may be full, or closed.
            stream.flush()
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))
    if "mpi4py.MPI" in sys.modules:  # Its finalisation would wait for every rank.
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def _after_fork() -> None:
    """A child has the lanes but not their threads, so dropping one would block for ever."""
    _leak([list(_open), list(_busy)])
    _open.clear()
    _busy.clear()
    _endings.clear()
    _shutdowns.clear()


def _leak(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


os.register_at_fork(after_in_child=_after_fork)
atexit.register(id, _AfterHandlers())
