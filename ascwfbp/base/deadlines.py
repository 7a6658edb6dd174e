"""Deadlines for calls that have none of their own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
THREAD_NAME = "ascwfbp"  # The names of all our threads begin with it.


def in_background(call: Callable[[], T]) -> futures.Future[T]:
    """Start a call on a daemon thread, which unlike a pool's cannot hold up the exit."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    except RuntimeError:  # From Python 3.12, no thread starts during exit.
        run()
    return future


def join_threads(seconds: float) -> None:
    """A thread that comes back from torch during the interpreter's exit would abort it."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD_NAME) and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


def within(seconds: float, call: Callable[[], T]) -> T:
    """The call's result, or TimeoutError. A late call is left running. Ctrl-C works meanwhile."""
    future = in_background(call)
    if not futures.wait([future], seconds).done:
        raise TimeoutError(f"no result after {seconds:g} s")
    return future.result()


def poll(done: Callable[[], object], seconds: float) -> bool:
    """Whether `done` came true in time. Pauses grow with the wait, so a long one uses no CPU."""
    began = time.monotonic()
    while not done():
        waited = time.monotonic() - began
        if waited > seconds:
            return False
        time.sleep(min(waited / 20, 0.02))
    return True
