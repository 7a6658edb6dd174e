"""A report's timelines as one SVG picture, on a shared time axis."""

from __future__ import annotations

import math
from collections.abc import Iterator
from html import escape

from ascwfbp.report.tracks import Bar, Chart
from ascwfbp.report.words import milliseconds

WIDTH, LEFT, RIGHT = 900, 70, 30
ROW, BAR, TITLE = 26, 20, 30
LETTER = 6.5  # The width of a letter of a label, at most.


def draw(charts: list[Chart]) -> str:
    ends = [bar.end_seconds for c in charts for bars in c.tracks.values() for bar in bars]
    longest = max(1e-6, *ends, *(chart.step_seconds for chart in charts))
    scale = (WIDTH - LEFT - RIGHT) / longest
    shapes, top = [], 0
    for chart in charts:
        title = f"{escape(chart.title)}: {milliseconds(chart.step_seconds)}"
        shapes.append(f'<text class="title" x="0" y="{top + 20}">{title}</text>')
        first = top = top + TITLE
        for name, bars in chart.tracks.items():
            shapes.append(f'<text x="0" y="{top + 14}">{name}</text>')
            shapes.extend(_bar(bar, top, scale) for bar in bars)
            top += ROW
        x = LEFT + chart.step_seconds * scale
        shapes.append(f'<path class="end" d="M{x:.1f} {first - 4}V{top}"/>')
    return (
        f'<svg viewBox="0 0 {WIDTH} {top + 24}" role="img" aria-label="Timeline of one step">'
        + "\n".join([*_axis(longest, scale, top), *shapes])
        + "</svg>"
    )


def _bar(bar: Bar, top: int, scale: float) -> str:
    seconds = bar.end_seconds - bar.start_seconds
    x, width = LEFT + bar.start_seconds * scale, max(seconds * scale - 0.7, 0.7)
    tip = escape(f"{bar.label}, {milliseconds(seconds)}\n{bar.detail}".strip())
    fitting = (
        text for text in (bar.label, *bar.label.split()[1:]) if len(text) * LETTER + 6 < width
    )
    label = next(fitting, "")
    return (
        f'<g><title>{tip}</title><rect class="{bar.kind}" x="{x:.1f}" y="{top}" '
        f'width="{width:.1f}" height="{BAR}" rx="2"/>'
        + (label and f'<text class="label" x="{x + 4:.1f}" y="{top + 14}">{label}</text>')
        + "</g>"
    )


def _axis(longest: float, scale: float, bottom: int) -> Iterator[str]:
    power = 10 ** math.floor(math.log10(longest / 8))
    tick = next(n * power for n in (1, 2, 5, 10) if n * power >= longest / 8)
    for index in range(int(longest / tick) + 1):
        x = LEFT + index * tick * scale
        yield f'<path class="grid" d="M{x:.1f} {TITLE - 4}V{bottom}"/>'
        yield f'<text class="tick" x="{x:.1f}" y="{bottom + 16}">{index * tick * 1e3:g} ms</text>'
