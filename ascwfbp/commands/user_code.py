"""Runs the `module:function` that a user names, and says where it failed."""

from __future__ import annotations

import contextlib
import importlib
import os
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import ascwfbp
from ascwfbp import profiler
from ascwfbp.base.text import visible
from ascwfbp.commands.processes import CommandError


@contextlib.contextmanager
def running(target: str, advice: str = "") -> Iterator[None]:
    """The user's code may parse the arguments, and what it prints is not the command's result."""
    arguments, sys.argv = sys.argv, [target]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except CommandError:
        raise
    except (Exception, SystemExit) as error:
        raise CommandError(f"{visible(target)} failed{_where_and_why(error)}{advice}") from None
    finally:
        sys.argv = arguments


def find_function(target: str) -> Callable[[], object]:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise CommandError(
            f"{target!r} names no function. Write module:function or file.py:function."
        )
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise CommandError(f"there is no file {source!r}")
        sys.path[:0] = [str(Path(source).resolve().parent), ""]
        names = runpy.run_path(source, run_name=Path(source).stem)
    else:
        sys.path.insert(0, "")
        names = vars(importlib.import_module(source))
    function: Callable[[], object] | None = names.get(name)
    if not callable(function):
        raise CommandError(f"{source!r} has no function {name!r}")
    return function


def _where_and_why(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
    ours = (os.path.dirname(ascwfbp.__file__), os.path.dirname(profiler.__file__))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, *ours))]
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return f"{where}: {type(error).__name__}: {error}"
