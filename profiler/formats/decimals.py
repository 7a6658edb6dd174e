"""Reads a table's numbers, whether its decimal mark is a point or a comma."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ascwfbp.base.checks import show
from ascwfbp.profiler.formats.table import Table

_LARGEST = 1e14


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{other} '\u2019\u00a0\u202f])\d{{3}}(?:(?P=gap)\d{{3}})*"
    return re.compile(
        rf"(?P<sign>[-+]?)(?=[{mark}]?\d)(?P<whole>{grouped}|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d+)?",
        re.ASCII,
    )


_POINT, _COMMA = _pattern(".", ","), _pattern(",", ".")


@dataclass(frozen=True)
class _Cell:
    line: int
    column: str
    title: str
    text: str
    whole: bool

    def read(self, pattern: re.Pattern[str]) -> float | None:
        match = pattern.fullmatch(self.text) if len(self.text) < 100 else None
        if not match:
            return None
        digits = match["whole"].replace(match["gap"] or "_", "")
        value = float(f"{match['sign']}0{digits}.{match['fraction'] or 0}{match['exponent'] or ''}")
        return value if 0 <= value <= _LARGEST and (value.is_integer() or not self.whole) else None

    def error(self, cause: str) -> ValueError:
        found = show(self.text) if self.text else "empty"
        return ValueError(f"line {self.line}: {self.title} is {found}: {cause}")


def read_numbers(
    table: Table, columns: Sequence[str], whole: Collection[str] = ()
) -> dict[str, list[float]]:
    """The columns as non-negative numbers, read with the one decimal mark that fits them all.

    They come back in bytes and seconds. A `whole` column may have fractions of a larger unit.
    """
    scales = {column: table.scales.get(column, Fraction(1)) for column in columns}
    integral = {column for column in whole if scales.get(column) == 1}
    titles = {column: table.titles.get(column, column) for column in columns}
    cells = [
        _Cell(row.line, column, titles[column], row.cells[column], column in integral)
        for row in table.rows
        for column in columns
    ]
    with_point, with_comma = [], []
    for cell in cells:
        with_point.append(cell.read(_POINT))
        with_comma.append(cell.read(_COMMA))
        if with_point[-1] is None and with_comma[-1] is None:
            kind = "a whole number" if cell.whole else "a number"
            raise cell.error(f"expected {kind} from 0 to {_LARGEST:g}, without a unit")

    values = min(with_point, with_comma, key=lambda values: values.count(None))
    # In "1.5" and "1.024" alike, a point in a file with no other convention is a decimal point.
    plain = table.delimiter != ";" and not any("," in cell.text for cell in cells)
    if plain and not any(cell.text.count(".") > 1 for cell in cells):
        values = with_point
    elif None not in with_point and None not in with_comma:
        for cell, first, second in zip(cells, with_point, with_comma, strict=True):
            # Between commas, "1,024" bytes and 1.024 ms can only mean what they do in English.
            usual = table.delimiter == "," and (cell.whole or "," not in cell.text)
            if first != second and not usual:
                raise cell.error(
                    f"it could be {first:g} or {second:g}: drop the thousands separator, or "
                    "add a fourth decimal"
                )
    numbers: dict[str, list[float]] = {column: [] for column in columns}
    for cell, value in zip(cells, values, strict=True):
        if value is None:
            mark = "point" if values is with_point else "comma"
            kind = "a whole number" if cell.whole else "a number"
            raise cell.error(f"expected {kind}, in a file whose decimal mark is a {mark}")
        scale = scales[cell.column]
        if scale != 1:  # Rounded, so that 74.78 us is the float nearest to 7.478e-05.
            value = float(f"{value * scale.numerator / scale.denominator:.15g}")
        numbers[cell.column].append(value)
    return numbers
