"""Writes a file in one piece: a reader sees the old contents or the new."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """A file that exists keeps its permissions, and a symbolic link its target."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # Never replace a pipe or a device.
        Path(path).write_bytes(content)
        return
    if old and not os.access(path, os.W_OK):  # A rename would not ask.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    target = Path(path).resolve()
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    mode = 0o600 if old else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _inherit(partial, target, old)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if partial.exists():
            partial.unlink()


def _inherit(partial: Path, target: Path, old: os.stat_result) -> None:
    """As much as the user and the file system allow: only root may give a file away."""
    for owner in (-1, old.st_uid):
        with contextlib.suppress(OSError):
            os.chown(partial, owner, old.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(target, partial)
