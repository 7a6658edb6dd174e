"""Figures as the cells of Markdown tables. A missing figure is an empty cell."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import median

Row = Mapping[str, object]


def table(rows: Sequence[Row]) -> str:
    """The rows' keys are the columns, less those that are empty throughout."""
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    header = [name for name in names if any(row.get(name) for row in rows)]
    body = [[str(row.get(name) or "") for name in header] for row in rows]
    lines = [header, ["---"] * len(header), *body] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: float, form: str) -> str:
    return "" if math.isnan(value) else form.format(value)


def spread(values: Sequence[float], digits: int, unit: str = "") -> str:
    """The median, and the least and the most if there are several."""
    if not values:
        return ""
    middle, least, most = (number(f(values), f"{{:.{digits}f}}") for f in (median, min, max))
    return middle + unit + f" ({least}-{most})" * (len(values) > 1)


def milliseconds(*seconds: float, digits: int = 0) -> str:
    return spread([value * 1e3 for value in seconds], digits)


def ratio(ours: Sequence[float], theirs: Sequence[float], value: float | None = None) -> str:
    """Our speed-up: `value`, or else that of the median rounds. Overlapping ranges are a tie."""
    if not ours or not theirs:
        return ""
    tie = len(ours) > 1 and min(ours) <= max(theirs) and min(theirs) <= max(ours)
    return f"{value or median(theirs) / median(ours):.2f}x" + " (tie)" * tie


def fastest(seconds: Mapping[str, Sequence[float]], *prefixes: str) -> str:
    """Of the names that start so, the one with the least median. Empty if there is none."""
    names = [name for name in seconds if name.startswith(prefixes)]
    return min(names, key=lambda name: median(seconds[name]), default="")


def span(counts: Sequence[float]) -> str:
    return "-".join(f"{count:g}" for count in sorted({min(counts), max(counts)})) if counts else ""


def size(count: float) -> str:
    return f"{count / 2**20:g} MiB" if count >= 2**20 else f"{count / 2**10:g} KiB"
