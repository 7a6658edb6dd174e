"""The layout suite's results as Markdown."""

from __future__ import annotations

import math
from statistics import median

from scipy import stats

from experiments.harness.driver import Result
from experiments.tables.markdown import fastest, milliseconds, ratio, spread, table


def tables(saved: Result) -> str:
    cells = saved["cells"]
    parts = {
        "Milliseconds for a step, measured: median (least-most)": [_times(c) for c in cells],
        "Speed-ups of those medians": [_ratios(cell) for cell in cells],
        **dict(_ranking(cell) for cell in cells if len(cell["plans"]) > 3),
        **dict(map(_sharding, saved.get("sharding", []))),
        "Seconds to plan 7B parameters on 1,024 devices, measured": [
            {
                "Options": row["options"] or "none (symbolic)",
                "Whole command": spread(row["seconds"], 1),
                "Search": spread(row["search_seconds"], 1),
            }
            for row in saved["planning"]
        ],
        "GB that a device sends for a square matmul, predicted": _scaling(saved["matmul"]),
    }
    return "\n\n".join(f"{title}\n\n{table(rows)}" for title, rows in parts.items() if rows)


def _head(cell: Result) -> Result:
    return {"Model": cell["model"], "Hosts": cell["hosts"]}


def _best(cell: Result, *prefixes: str) -> list[float]:
    seconds: dict[str, list[float]] = cell["step_seconds"]
    return seconds[fastest(seconds, *prefixes)]


def _times(cell: Result) -> Result:
    names = {"Best DDP": "DDP", "Expert": "expert", "One process": "one process"}
    names |= {"Profiled plan": "profiled", "Symbolic plan": "symbolic"}
    return _head(cell) | {title: milliseconds(*_best(cell, name)) for title, name in names.items()}


def _ratios(cell: Result) -> Result:
    profiled, symbolic = _best(cell, "profiled"), _best(cell, "symbolic")
    same = [name for name in ("symbolic", "expert") if cell["plans"][name]["same_as"] == "profiled"]
    return _head(cell) | {
        "Profiled over DDP": ratio(profiled, _best(cell, "DDP")),
        "Over the best of three": ratio(profiled, _best(cell, "DDP", "expert", "one process")),
        "Symbolic over profiled": ratio(symbolic, profiled),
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


def _sharding(cell: Result) -> tuple[str, list[Result]]:
    def text(*values: float) -> str:
        return f"{median(values) / 1e6:.0f}" if cell["memory"] else milliseconds(*values)

    unit = "a rank's peak in MB" if cell["memory"] else "milliseconds for a step"
    return f"A Hugging Face decoder on {cell['hosts']} hosts: {unit}", [
        {
            "Variant": name,
            "Measured": text(*values),
            "Predicted": text(cell["predicted"][name]) if name in cell["predicted"] else "",
        }
        for name, values in sorted(cell["measured"].items())
    ]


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
