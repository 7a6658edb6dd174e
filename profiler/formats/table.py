"""Finds named columns in a delimited text file, as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

MAX_FILE_BYTES = 16 * 2**20
MAX_ROWS = 100_000
MAX_LINES = 3 * MAX_ROWS
HEADER_LINES = 100

_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    delimiter: str
    rows: list[Row]


def read_table(
    path: str | os.PathLike[str], required: Sequence[str], optional: Sequence[str] = ()
) -> Table:
    """The wanted cells of each row below the header. Errors name the line but not the file."""
    lines = _read_lines(path)
    above, delimiter, header = _find_header(lines, required)
    _check_header(header, above + 1, required, optional)
    wanted = {name: header.index(name) for name in (*required, *optional) if name in header}
    width = max(index + 1 for index, name in enumerate(header) if name or index == 0)
    rows: list[Row] = []
    for line, cells in _records(lines, above + 1, delimiter):
        filled = [cell for cell in cells if cell]
        if not filled or (len(filled) == 1 and filled[0].startswith("#")):
            continue
        if any(cells[width:]):
            raise ValueError(
                f"line {line}: more cells than the header's {width}: "
                f"put quotes around any value that contains {delimiter!r}"
            )
        row = {name: cells[i] if i < len(cells) else "" for name, i in wanted.items()}
        if all(_column_name(cell) == name for name, cell in row.items()):
            continue  # The header again, as in files joined end to end.
        if len(rows) == MAX_ROWS:
            raise ValueError(f"line {line}: more than {MAX_ROWS:,} rows")
        rows.append(Row(line, row))
    if not rows:
        raise ValueError(f"no rows below the header on line {above + 1}")
    return Table(delimiter, rows)


def _read_lines(path: str | os.PathLike[str]) -> list[str]:
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"larger than {MAX_FILE_BYTES // 2**20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("a workbook or an archive, not text: save it as CSV")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text: save it as CSV UTF-8") from None
    lines = list(islice(io.StringIO(text.rstrip("\x1a"), newline=None), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise ValueError(f"more than {MAX_LINES:,} lines")
    return lines


def _find_header(lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its delimiter and its column names."""
    nearest, missing = 0, list(required)
    for above, line in enumerate(lines[:HEADER_LINES]):
        if len(line) > csv.field_size_limit():
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_column_name(cell) for cell in cells]
            absent = [name for name in required if name not in header]
            if not absent:
                return above, delimiter, header
            if len(absent) < len(missing):
                nearest, missing = above + 1, absent
    if nearest:
        raise ValueError(f"line {nearest}: the header has no column {' or '.join(missing)}")
    if not any(line.strip() for line in lines):
        raise ValueError("the file is empty")
    raise ValueError(f"no header {','.join(required)} in the first {HEADER_LINES} lines")


def _check_header(
    header: list[str], line: int, required: Sequence[str], optional: Sequence[str]
) -> None:
    for name in (*required, *optional):
        if header.count(name) > 1:
            raise ValueError(f"line {line}: two columns are named {name}")
    for name in optional:
        # Passing over `forward_s` as an unknown column would quietly give a wrong answer.
        alike = [other for other in header if other.split("_")[0] == name.split("_")[0]]
        if alike and name not in header:
            raise ValueError(f"line {line}: unknown column {alike[0][:40]!r}: did you mean {name}?")


def _column_name(cell: str) -> str:
    """`Backward (ms)` is `backward_ms`."""
    return re.sub(r"[\W_]+", "_", cell.casefold()).strip("_")


def _records(lines: list[str], skip: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells, trimmed."""
    trimmed = (line.rstrip(" \n") + "\n" for line in lines[skip:])
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: not valid CSV ({error}): check its quotes") from None
