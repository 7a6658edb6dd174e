"""Child processes of the commands."""

from __future__ import annotations

import contextlib
import subprocess
from typing import Any

import psutil

from ascwfbp.base.deadlines import poll


class CommandError(Exception):
    """A failure that the command line reports as a message, with no traceback."""


def end_tree(child: subprocess.Popen[Any]) -> None:
    """Kill a child that is still running, and everything that it started."""
    if child.poll() is not None:
        return
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    child.wait(timeout=30)
    poll(lambda: not any(map(_is_alive, family)), 30)  # They may still hold ports, or a GPU.


def _is_alive(process: psutil.Process) -> bool:
    """A container's first process may never collect a zombie."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
