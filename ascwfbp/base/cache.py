"""Keeps what a job has worked out for the next one. Losing it costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path

from ascwfbp.base.files import write_whole

VERSION = 1


def folder() -> Path:
    if chosen := os.environ.get("ASCWFBP_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "ascwfbp")


def read(kind: str, key: object) -> str | None:
    """What was written under this key, which is any JSON value. A damaged entry is a miss."""
    try:
        entry = json.loads(_path(kind, key).read_bytes())
        text = entry["text"]
        whole = entry["version"] == VERSION and entry["digest"] == _digest(text)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    return str(text) if whole else None


def write(kind: str, key: object, text: str) -> None:
    entry = {"version": VERSION, "digest": _digest(text), "text": text}
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(entry).encode())


def _path(kind: str, key: object) -> Path:
    return folder() / kind / f"{_digest(key)}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
