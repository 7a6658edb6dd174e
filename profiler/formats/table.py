"""Reads the rows of a delimited text file, as spreadsheets and people save them."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from ascwfbp.profiler.formats.columns import Header, title_of
from ascwfbp.profiler.formats.text import check_rows


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    """`titles` has the file's name for a column, and `scales` its factor to bytes or seconds."""

    rows: list[Row]
    delimiter: str = " "
    scales: Mapping[str, Fraction] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)


def read_table(lines: list[str], header: Header) -> Table:
    """The cells of each row below the header."""
    wanted = header.positions()
    titles = {name: header.titles[index] for name, index in wanted.items()}
    width = max(index + 1 for index, title in enumerate(header.titles) if title or index == 0)
    unwanted = [i for i in range(width) if i not in wanted.values() and header.titles[i]]
    rows: list[Row] = []
    for line, cells in _records(lines, header.line, header.delimiter):
        filled = [cell for cell in cells if cell]
        if not filled or (len(filled) == 1 and filled[0].startswith(("#", "```"))):
            continue
        if all("--" in cell and not cell.strip("-:") for cell in filled):
            continue  # The rule under a Markdown header.
        if any(cells[width:]):
            raise ValueError(
                f"line {line}: more cells than the header's {width}: "
                f"put quotes around any value that contains {header.delimiter!r}"
            )
        row = {name: cells[i] if i < len(cells) else "" for name, i in wanted.items()}
        if all(title_of(cell) == titles[name] for name, cell in row.items()):
            continue  # The header again, as in files joined end to end.
        rows.append(Row(line, row, tuple(cells[i] for i in unwanted if i < len(cells))))
        check_rows(len(rows), line)
    if not rows:
        raise ValueError(f"no rows below the header on line {header.line}")
    for name in (column.name for column in header.columns if not column.required):
        if name in titles and not any(row.cells[name] for row in rows):
            del titles[name]
            for empty in rows:
                del empty.cells[name]
    present = [column for column in header.columns if column.name in titles]
    scales = {column.name: column.scale(titles[column.name]) or Fraction(1) for column in present}
    return Table(rows, header.delimiter, scales, titles)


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
