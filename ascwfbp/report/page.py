"""A report as one HTML file that loads nothing and runs nothing."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from ascwfbp.report.drawing import draw
from ascwfbp.report.sections import Section
from ascwfbp.report.tracks import Chart

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="ascwfbp report, version 1">
<style>
:root { color-scheme: light dark; --ink: #1c2330; --paper: #fff; --rule: #dde1e8; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --paper: #14181f; --rule: #333b48; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 900px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word; }
h1 { font-size: 1.7em; line-height: 1.2; margin: 0 0 .4em; }
h2 { font-size: 1.1em; margin: 1.8em 0 .3em; }
p { margin: .3em 0; }
table { border-collapse: collapse; margin: .5em 0; }
th, td { padding: .25em 1.4em .25em 0; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: top; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.wide { overflow-x: auto; }
.shares { display: flex; height: 26px; margin: 1em 0 .4em; }
.key { display: inline-block; margin-right: 1.2em; font-size: .9em; }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
.key i, .shares div { background: var(--colour); print-color-adjust: exact; }
svg { min-width: 700px; font-size: 12px; fill: var(--ink); }
rect { fill: var(--colour); }
.title { font-weight: 600; font-size: 13px; }
.label { fill: #10151c; font-size: 11px; }
.tick { text-anchor: middle; }
.grid { stroke: var(--rule); }
.end { stroke: var(--ink); stroke-dasharray: 3 3; }
.forward { --colour: #b5d6f2; }
.backward, .compute { --colour: #6aaee6; }
.update { --colour: #8fd3b6; }
.wait, .unexplained { --colour: #c2c6cd; }
.transfer, .exposed { --colour: #f2b04e; }
.gather, .lag { --colour: #d98fc0; }
</style>
"""


def render(
    sections: list[Section], parts: list[tuple[str, str, float]], charts: list[Chart]
) -> str:
    verdict, advice, *rest = sections
    total = sum(seconds for _, _, seconds in parts) or 1
    shares = (f'<div class="{kind}" style="width:{s / total:.2%}"></div>' for kind, _, s in parts)
    kinds = {bar.kind: bar.kind for c in charts for bars in c.tracks.values() for bar in bars}
    notes = [
        "The prediction is for the slowest rank. The measurement is from the reporting rank, whose "
        "transfers also wait for the others.",
        "The dashed line ends the step. Point at a bar to see its gradients.",
    ]
    if len(charts) == 1:
        notes.append("No step has been traced under this schedule yet.")
    blocks = [
        f"{HEAD}<title>ascwfbp: {escape(verdict.title)}</title>",
        _section(verdict, "h1"),
        f'<div class="shares">{"".join(shares)}</div>',
        _keys((kind, name) for kind, name, _ in parts),
        _section(advice),
        _section(Section("Timeline", (*notes,))),
        f'<div class="wide">{draw(charts)}</div>',
        _keys(kinds.items()),
        *map(_section, rest),
    ]
    return "\n".join(blocks) + "\n</html>\n"


def _keys(names: Iterable[tuple[str, str]]) -> str:
    keys = (f'<span class="key"><i class="{kind}"></i>{name}</span>' for kind, name in names)
    return f"<p>{''.join(keys)}</p>"


def _section(section: Section, heading: str = "h2") -> str:
    text = f"<{heading}>{escape(section.title)}</{heading}>\n"
    text += f"<p>{escape(' '.join(section.sentences))}</p>"
    if not section.rows:
        return text
    rows = []
    for index, row in enumerate(section.rows):
        tag = "td" if index else "th"
        cells = (
            f'<{tag} class="{"number" if side == ">" else "words"}">{escape(cell)}</{tag}>'
            for cell, side in zip(row, section.columns, strict=True)
        )
        rows.append(f"<tr>{''.join(cells)}</tr>\n")
    return f'{text}\n<div class="wide"><table>\n{"".join(rows)}</table></div>'
