"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import Any

from experiments.tables.comparison import Speedup
from experiments.tables.markdown import Row, milliseconds, table
from experiments.workloads.fusion import MODELS

Result = dict[str, Any]


def tables(results: Sequence[Result]) -> str:
    parts = [table([row(result) for result in results]) for row in (_steps, _ratios, _search)]
    return "\n\n".join(filter(None, parts))


def _steps(result: Result) -> Row:
    seconds, ddp = result["step_seconds"], _fastest(result, "ddp")
    return {
        "Model": MODELS[result["model"]].title,
        "Eager": milliseconds(*seconds.get("eager", ())),
        "One graph": milliseconds(*seconds.get("whole", ())),
        "DDPOptimizer": ddp and f"{milliseconds(*seconds[ddp])}, {ddp.partition(':')[2]} MiB",
        "Joint search": milliseconds(*seconds.get("joint", ())),
        "With `overlap=`": milliseconds(*seconds.get("overlap", ())),
        "Ideal": milliseconds(max(median(seconds["alone"]), result["wire_seconds"])),
    }


def _ratios(result: Result) -> Row:
    return {
        "Model": MODELS[result["model"]].title,
        "Link": f"{result['bits_per_second'] / 1e9:.2f} Gb/s",
        "Wire, ms": milliseconds(result["wire_seconds"]),
        "Backward, ms": milliseconds(result["backward_seconds"]),
        "Over eager": _speedup(result, "eager"),
        "Over one graph": _speedup(result, "whole"),
        "Over DDPOptimizer": _speedup(result, "ddp"),
    }


def _search(result: Result) -> Row:
    row: dict[str, object] = {"Model": MODELS[result["model"]].title}
    if fusion := result["fusion"].get("joint"):
        measured = median(result["step_seconds"]["joint"])

        def predicted(seconds: float) -> str:
            return f"{milliseconds(seconds)} ({seconds / measured - 1:+.1%})"

        row |= {
            "Regions": str(len(fusion["regions"])),
            "Kept": fusion["kept"],
            "Recomputed": str(fusion["recomputed"]),
            "Groups": str(fusion["groups"]),
            "Search, s": f"{fusion['search_seconds']:.1f}",
            "Simulated in the search, ms": predicted(fusion["step_seconds"]),
            "Simulated from the real regions, ms": predicted(fusion["profiled_step_seconds"]),
        }
    return row


def _fastest(result: Result, prefix: str) -> str:
    seconds = result["step_seconds"]
    names = [name for name in seconds if name.startswith(prefix)]
    return str(min(names, key=lambda name: median(seconds[name]), default=""))


def _speedup(result: Result, peer: str) -> Speedup | None:
    ours, theirs = (result["step_seconds"].get(name) for name in ("joint", _fastest(result, peer)))
    if not ours or not theirs:
        return None
    tie = min(ours) <= max(theirs) and min(theirs) <= max(ours)
    return Speedup(median(theirs) / median(ours), tie if len(ours) > 1 else None)
