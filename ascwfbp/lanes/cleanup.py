"""Frees lanes without blocking, and makes sure that a failed process ends."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import os
import sys
import threading
import weakref
from concurrent import futures
from typing import Protocol

from ascwfbp.deadlines import poll
from ascwfbp.lanes.lane import Lane

EXIT_SECONDS = 5


class Closable(Protocol):
    def close(self, reason: str = "") -> None: ...


_open: weakref.WeakSet[Closable] = weakref.WeakSet()
_busy: list[Lane] = []
_lingering: list[object] = []
_endings: dict[futures.Future[None], float] = {}
_failed = False


def watch(lanes: Closable) -> None:
    """Close these lanes at exit, before Horovod's exit handler can block on another rank."""
    _open.add(lanes)
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def set_failed(failed: bool) -> None:
    global _failed
    _failed = failed


def retire(lanes: list[Lane], seconds: float = 0) -> None:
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
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # From Python 3.12, no thread starts during exit.
        timer.start()


def finish_before_exit(ending: futures.Future[None], seconds: float) -> None:
    """A thread that comes back from torch during the interpreter's exit would abort it."""
    _endings[ending] = seconds
    ending.add_done_callback(_endings.pop)


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)  # Python sets it when an exception ends the script.
    if error is not None or _failed:
        # Horovod's shutdown and MPI's finalisation wait for ranks that may never come.
        # faulthandler's timer needs no GIL, and ends the process with status 1.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        silent = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(EXIT_SECONDS, exit=True, file=silent)
        if "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(1)
    for lanes in list(_open):
        lanes.close(f"raised {type(error).__name__}: {error}"[:500] if error else "")
    retire([])
    poll(lambda: not _endings, max(list(_endings.values()), default=0))
    poll(lambda: not _lingering, 1)
    _leak(_busy)


def _after_fork() -> None:
    """A child has the lanes but not their threads, so dropping one would block for ever."""
    _leak([list(_open), list(_busy)])
    _open.clear()
    _busy.clear()
    _endings.clear()


def _leak(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


os.register_at_fork(after_in_child=_after_fork)
