"""Recognises a table's header, however its columns are spelled and whatever their units."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

HEADER_LINES = 100
MAX_COLUMNS = 1000
_DELIMITERS = ",;\t|"

BYTES = {
    name: Fraction(scale)
    for names, scale in (
        ("b byte bytes nbytes", 1),
        ("kb", 10**3),
        ("mb", 10**6),
        ("gb", 10**9),
        ("kib", 2**10),
        ("mib", 2**20),
        ("gib", 2**30),
    )
    for name in names.split()
}
SECONDS = {
    name: Fraction(1, per_second)
    for names, per_second in (
        ("s sec secs seconds", 1),
        ("ms msec milliseconds", 10**3),
        ("us \u03bcs usec microseconds", 10**6),
        ("ns nsec nanoseconds", 10**9),
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Column:
    """`name` is the usual spelling. Any other is one of `stems`, then one of `units` if any."""

    name: str
    stems: str
    units: Mapping[str, Fraction] = field(default_factory=dict)
    required: bool = True

    def scale(self, title: str) -> Fraction | None:
        """The factor from the title's unit to bytes or seconds. None for another column's title."""
        if not self.units:
            return Fraction(1) if re.fullmatch(self.stems, title) else None
        stem, _, unit = title.rpartition("_")
        if unit in self.units and re.fullmatch(self.stems, stem.removesuffix("_in")):
            return self.units[unit]
        return None

    def find(self, titles: Sequence[str]) -> list[int]:
        usual = [index for index, title in enumerate(titles) if title == self.name]
        return usual or [index for index, title in enumerate(titles) if self.scale(title)]


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    titles: list[str]
    columns: Sequence[Column]

    def positions(self) -> dict[str, int]:
        """Where each column that is present lies."""
        positions = {}
        for column in self.columns:
            found = column.find(self.titles)
            if len(found) > 1:
                first, second = (self.titles[index] for index in found[:2])
                clash = f"two columns are named {first}"
                if first != second:
                    clash = f"both {first} and {second} could be {column.name}"
                raise ValueError(f"line {self.line}: {clash}: remove or rename one")
            if found:
                positions[column.name] = found[0]
            elif column.units and (alike := self.without_unit(column)):
                # Passing over `forward` as an unknown column would quietly give a wrong answer.
                raise ValueError(
                    f"line {self.line}: the column {alike[:40]!r} has no known unit: "
                    f"did you mean {column.name}?"
                )
        return positions

    def without_unit(self, column: Column) -> str | None:
        alike = (t for t in self.titles if t and re.match(f"(?:{column.stems})(?:_|$)", t))
        return next(alike, None)


def find_header(lines: Sequence[str], layouts: Sequence[Sequence[Column]]) -> Header | None:
    """The first line with all that one of the layouts requires. None if no line comes close."""
    nearest: Header | None = None
    missing: list[Column] = []
    best, wide = 0.0, 0
    for number, line in enumerate(lines[:HEADER_LINES], start=1):
        if len(line) > csv.field_size_limit():
            continue
        for delimiter in _DELIMITERS:
            plain = line.replace("\0", "?")  # Before Python 3.11, csv refuses a NUL.
            cells = next(csv.reader([plain], delimiter=delimiter, skipinitialspace=True), [])
            if len(cells) > MAX_COLUMNS:
                wide = wide or number
                continue
            titles = [title_of(cell) for cell in cells]
            for columns in layouts:
                required = [column for column in columns if column.required]
                absent = [column for column in required if not column.find(titles)]
                if not absent:
                    return Header(number, delimiter, titles, columns)
                if (share := 1 - len(absent) / len(required)) > best:
                    nearest, missing = Header(number, delimiter, titles, columns), absent
                    best = share
    if nearest is None and wide:
        raise ValueError(f"line {wide}: more than {MAX_COLUMNS:,} columns: remove the unused ones")
    if nearest is None:
        return None
    cause = f"the header has no column {' or '.join(column.name for column in missing)}"
    if alike := next(filter(None, (nearest.without_unit(c) for c in missing if c.units)), None):
        cause += f", and {alike[:40]!r} has no known unit: add one to its name"
    raise ValueError(f"line {nearest.line}: {cause}")


def title_of(cell: str) -> str:
    """`Backward (ms)` and `BackwardMs` are `backward_ms`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", cell[:200])
    return re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")
