"""Checks, before the work, that an output can be written and would destroy nothing."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

Path = str | os.PathLike[str]

PLOT_CREATOR = "Drawn by ascwfbp plan"
_MARKS = {
    "plot": rf"(?:Software\x00|<dc:title>|/Creator \(){PLOT_CREATOR}",
    "report": r'\A<!doctype html>.{0,500}<meta name="generator" content="ascwfbp report',
    "trace": r'"otherData": \{"kind": "ascwfbp trace"[^{}]*\}\}\s*\Z',
}
_END_BYTES = 2**16


def check_output(path: Path, option: str, kind: str, inputs: Iterable[Path | None] = ()) -> None:
    """It may replace only an empty file or an earlier output of its `kind`, and never an input."""
    name, target = os.fspath(path), os.path.realpath(path)
    folders = os.path.dirname(name) or ".", os.path.dirname(target)
    if os.path.isdir(target) or not all(map(os.path.isdir, folders)):
        raise ValueError(f"{option} must name a file in a folder that exists, not {name!r}")
    if os.path.exists(path) and not os.path.isfile(path):
        return  # A pipe or a device holds nothing to lose.
    fix = f"give {option} another name"
    for read in filter(None, inputs):
        if os.path.realpath(read) == target:
            raise ValueError(f"{option} would overwrite the input, {os.fspath(read)!r}: {fix}")
    for needed in (target, os.path.dirname(target)):
        if os.path.lexists(needed) and not os.access(needed, os.W_OK):
            raise ValueError(f"{needed!r} is not writable: {fix}")
    if os.path.exists(path) and not _is_replaceable(path, kind):
        raise ValueError(
            f"{option} would overwrite {name!r}, which is not a {kind} file that ascwfbp wrote: "
            f"{fix}, or remove that file"
        )


def _is_replaceable(path: Path, kind: str) -> bool:
    with open(path, "rb") as file:
        ends = file.read(_END_BYTES)
        file.seek(max(file.tell(), os.path.getsize(path) - _END_BYTES))
        ends += file.read(_END_BYTES)
    mark = _MARKS.get(kind, rf'\A\{{\s*"kind": "{kind}",\s*"version": ')
    return not ends or bool(re.search(mark.encode(), ends, re.DOTALL))
