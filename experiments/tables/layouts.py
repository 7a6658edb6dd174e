"""The results as Markdown."""

from __future__ import annotations

import math
from statistics import median
from typing import Any

from scipy import stats

from experiments.tables.comparison import Speedup
from experiments.tables.markdown import milliseconds, table

Result = dict[str, Any]


def tables(saved: Result) -> str:
    cells = saved["cells"]
    parts = {
        "Milliseconds for a step, measured: median (least-most)": [_times(c) for c in cells],
        "Speed-ups of those medians": [_ratios(cell) for cell in cells],
        **dict(_ranking(cell) for cell in cells if len(cell["plans"]) > 3),
        "Seconds to plan 7B parameters on 1,024 devices, measured": [
            {
                "Options": row["options"] or "none (symbolic)",
                "Whole command": _seconds(row["seconds"]),
                "Search": _seconds(row["search_seconds"]),
            }
            for row in saved["planning"]
        ],
        "GB that a device sends for a square matmul, predicted": _scaling(saved["matmul"]),
    }
    return "\n\n".join(f"{title}\n\n{table(rows)}" for title, rows in parts.items() if rows)


def _head(cell: Result) -> Result:
    return {"Model": cell["model"], "Hosts": cell["hosts"]}


def _best(cell: Result, *prefixes: str) -> list[float]:
    rounds: list[list[float]] = [
        seconds for name, seconds in cell["step_seconds"].items() if name.startswith(prefixes)
    ]
    return min(rounds, key=median)


def _times(cell: Result) -> Result:
    names = {"Best DDP": "DDP", "Expert": "expert", "One process": "one process"}
    names |= {"Profiled plan": "profiled", "Symbolic plan": "symbolic"}
    return _head(cell) | {title: milliseconds(*_best(cell, name)) for title, name in names.items()}


def _ratios(cell: Result) -> Result:
    def over(ours: list[float], theirs: list[float]) -> str:
        tie = min(ours) <= max(theirs) and min(theirs) <= max(ours)
        return str(Speedup(median(theirs) / median(ours), tie))

    profiled, symbolic = _best(cell, "profiled"), _best(cell, "symbolic")
    same = [name for name in ("symbolic", "expert") if cell["plans"][name]["same_as"] == "profiled"]
    return _head(cell) | {
        "Profiled over DDP": over(profiled, _best(cell, "DDP")),
        "Over the best of three": over(profiled, _best(cell, "DDP", "expert", "one process")),
        "Symbolic over profiled": over(symbolic, profiled),
        "Same plan as profiled": ", ".join(same),
    }


def _ranking(cell: Result) -> tuple[str, list[Result]]:
    pairs = {
        name.removeprefix("plan: "): (plan["predicted_seconds"], cell["step_seconds"][name])
        for name, plan in cell["plans"].items()
        if plan["same_as"] == name
    }
    rho = stats.spearmanr([(guess, median(rounds)) for guess, rounds in pairs.values()]).statistic
    title = (
        f"{cell['model']} on {cell['hosts']} hosts: Spearman's rank correlation is {rho:.3f} over "
        f"{len(pairs)} different plans"
    )
    return title, [
        {"Plan": name, "Predicted, ms": milliseconds(guess), "Measured, ms": milliseconds(*rounds)}
        for name, (guess, rounds) in sorted(pairs.items(), key=lambda pair: pair[1])
    ]


def _seconds(rounds: list[float]) -> str:
    return f"{median(rounds):.1f} ({min(rounds):.1f}-{max(rounds):.1f})"


def _scaling(rows: list[Result]) -> list[Result]:
    def exponent(row: Result, last: Result) -> str:
        fall = math.log(row["sent_bytes"] / last["sent_bytes"], row["devices"] / last["devices"])
        return f"{fall:.2f}"

    return [
        {
            "Devices": row["devices"],
            "Chosen": f"{row['sent_bytes'] / 1e9:.3f}",
            "Exponent": exponent(row, rows[at - 1]) if at else "",
            "Data parallel": f"{row['data_sent_bytes'] / 1e9:.1f}",
        }
        for at, row in enumerate(rows)
    ]
