"""What rounding costs in validation loss, and how soon each variant reaches the same loss."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from experiments.tables.markdown import Row, milliseconds, table
from experiments.workloads.real_data import TITLES

GOAL = 2 / 3  # The loss to reach is the exact runs' after this share of their steps.


def tables(results: Sequence[dict[str, Any]]) -> str:
    return "\n\n".join(map(_section, results))


def steps_until(curve: Sequence[float], goal: float, steps: int) -> float | None:
    """When a curve of evenly spaced losses first comes down to the goal, on straight lines."""
    for number, (before, after) in enumerate(pairwise(curve)):
        if after <= goal:
            part = (before - goal) / (before - after) if before > goal else 0.0
            return (number + part) * steps / (len(curve) - 1)
    return None


def _section(result: dict[str, Any]) -> str:
    means = {
        name: [fmean(losses) for losses in zip(*curves, strict=True)]
        for name, curves in result["losses"].items()
    }
    exact = means["exact"]
    goal = exact[round(GOAL * (len(exact) - 1))]
    rows: list[Row] = []
    for name, mean in means.items():
        finals, seconds = (
            [curve[-1] for curve in result["losses"][name]],
            result["step_seconds"][name],
        )
        steps = steps_until(mean, goal, result["steps"])
        rows.append(
            {
                "Variant": name.replace("powersgd:", "PowerSGD, rank "),
                "Final loss": f"{mean[-1]:.4f} ({min(finals):.4f}-{max(finals):.4f})",
                "Over exact": f"{mean[-1] - exact[-1]:+.4f}",
                "Step, ms": milliseconds(*seconds),
                "Steps to the goal": "never" if steps is None else f"{steps:.0f}",
                "Seconds to the goal": steps and f"{steps * median(seconds):.1f}",
            }
        )
    return (
        f"{TITLES[result['task']]}, {result['steps']} steps from a loss of {exact[0]:.3f}. The "
        f"goal is {goal:.4f}, on {result['bits_per_second'] / 1e6:.0f} Mb/s. Means (least-most) of "
        f"{len(result['losses']['exact'])} seed(s):\n\n{table(rows)}"
    )
