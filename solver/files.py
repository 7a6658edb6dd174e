"""Writes a file in one piece: a reader sees the old contents or the new."""

from __future__ import annotations

import os
from pathlib import Path


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):  # Never replace a pipe or a device.
        Path(path).write_bytes(content)
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
