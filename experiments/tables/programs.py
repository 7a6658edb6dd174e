"""The program suite's results as Markdown."""

from __future__ import annotations

from statistics import median

from experiments.harness.driver import Result
from experiments.tables.markdown import Row, milliseconds, ratio, table


def tables(saved: Result) -> str:
    return table([_row(row) for row in saved["rows"]])


def _row(row: Result) -> Row:
    peers = dict(row["seconds"])
    ours = peers.pop("program")
    return {
        "Workload": row["workload"],
        "Link": row["rate"],
        "Size": f"{row['size']:,}",
        "Plain, ms": ", ".join(
            f"{name} " * (len(peers) > 1) + milliseconds(*seconds, digits=1)
            for name, seconds in peers.items()
        ),
        "Program, ms": milliseconds(*ours, digits=1),
        "Speed-up": ratio(ours, min(peers.values(), key=median)),
        "Schedule": row["schedule"],
    }
