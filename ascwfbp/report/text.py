"""A report for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from ascwfbp.report.sections import Section

WIDTH = 100


def render(sections: list[Section]) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in sections)


def _lines(section: Section) -> Iterator[str]:
    yield section.title
    for sentence in section.sentences:
        yield textwrap.fill(sentence, WIDTH, initial_indent="  ", subsequent_indent="  ")
    widths = [max(map(len, column)) for column in zip(*section.rows, strict=True)]
    for row in section.rows:
        *first, last = (
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, section.columns, widths, strict=True)
        )
        start = "  ".join(["  ", *first, ""])
        if section.columns[-1] == "<" and len(start) < WIDTH / 2:
            last = f"\n{' ' * len(start)}".join(textwrap.wrap(last, WIDTH - len(start)))
        yield (start + last).rstrip()
