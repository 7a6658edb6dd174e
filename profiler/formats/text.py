"""Turns a file into lines, within the limits on its size."""

from __future__ import annotations

import io
import json
import os
from itertools import islice

from ascwfbp.solver import document

MAX_FILE_BYTES = 16 * 2**20
MAX_ROWS = document.MAX_ENTRIES
MAX_LINES = 3 * MAX_ROWS
MAX_TABLES = 1000


def read_text(path: str | os.PathLike[str]) -> str:
    """Errors here and in the other readers name the line. `read_file` adds the file."""
    with open(path, "rb") as file:
        data = file.read(document.MAX_FILE_BYTES + 1)
    _check_size(data, document.MAX_FILE_BYTES)
    try:
        text = data.decode(json.detect_encoding(data)).rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line}: not UTF-8 or UTF-16 text: save it as UTF-8. If it is an archive, unpack "
            "it, and if a workbook, save it as CSV"
        ) from None
    if not is_json(text):
        _check_size(data, MAX_FILE_BYTES)
    return text


def _check_size(data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise ValueError(f"larger than {limit // 2**20} MiB: keep only the part to be read")


def is_json(text: str) -> bool:
    return text.lstrip().startswith("{")


def split_lines(text: str) -> list[str]:
    """Each line ends in a newline, unless the file ends without one."""
    lines = list(islice(io.StringIO(text, newline=None), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise ValueError(f"more than {MAX_LINES:,} lines")
    if not text.strip():
        raise ValueError("the file is empty")
    return lines


def check_rows(count: int, line: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"line {line}: more than {MAX_ROWS:,} rows")
