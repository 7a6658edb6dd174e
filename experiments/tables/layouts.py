"""The layout suite's results as Markdown."""

from __future__ import annotations

import math
from statistics import median

from experiments.harness.driver import Result
from experiments.tables.markdown import fastest, milliseconds, ratio, spread, table


def tables(saved: Result) -> str:
    parts = {
        **dict(map(_cell, saved["cells"])),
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


def _cell(cell: Result) -> tuple[str, list[Result]]:
    def text(*values: float) -> str:
        return f"{median(values) / 1e6:.0f}" if cell["memory"] else milliseconds(*values)

    measured, rows = cell["measured"], []
    for name, values in sorted(measured.items()):
        rows.append(row := {"Variant": name, "Measured": text(*values)})
        if guess := cell["predicted"].get(name):
            row["Predicted"] = f"{text(guess)} ({guess / median(values) - 1:+.0%})"
        if guess and not cell["memory"]:
            peers = ["FSDP2"] if "limit" in name else ["DDP", "FSDP2", "tensor parallel"]
            peer = "FSDP2, freeing" if "tight" in name else fastest(measured, *peers)
            row["Speed-up"] = f"{ratio(values, measured[peer])} {peer}"
    unit = "a rank's peak in MB" if cell["memory"] else "milliseconds for a step"
    return f"A Hugging Face decoder on {cell['hosts']} hosts at {cell['rate']}: {unit}", rows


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
