"""Sizes, times and names as the commands print them."""

from __future__ import annotations

import contextlib
import os
import sys

from ascwfbp.base.checks import escaped

_NAME_WIDTH = 32


def short_name(name: str) -> str:
    return visible(name if len(name) <= _NAME_WIDTH else "~" + name[1 - _NAME_WIDTH :])


def visible(text: str) -> str:
    """Escaped, and with nothing that standard output could not encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return escaped(text).encode(encoding, "backslashreplace").decode(encoding)


def tell(line: str) -> None:
    """One escaped line to standard error, in one write. It is lost if that is full or closed."""
    stream, text = sys.stderr, f"{escaped(line)}\n"
    with contextlib.suppress(OSError, ValueError):
        if stream is sys.__stderr__ and stream:
            # Past the buffer: what stays there fails again at exit, which makes the status 120.
            stream.flush()
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
        elif stream:
            print(text, end="", file=stream, flush=True)


def size_text(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} B"


def count_text(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def abridged(rows: list[str], most: int, noun: str) -> list[str]:
    """The first and last rows, if there are many."""
    if len(rows) <= most + 1:
        return rows
    half = most // 2
    gap = f"  ... {len(rows) - 2 * half} more {noun}: --json lists them all"
    return [*rows[:half], gap, *rows[-half:]]
