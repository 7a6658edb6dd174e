"""The fusion suite's results as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from experiments.harness.driver import Result
from experiments.tables.markdown import Row, fastest, milliseconds, ratio, table
from experiments.workloads.fusion import MODELS


def tables(results: Sequence[Result]) -> str:
    parts = [table([row(result) for result in results]) for row in (_steps, _ratios, _search)]
    return "\n\n".join(filter(None, parts))


def _steps(result: Result) -> Row:
    seconds, ddp = result["step_seconds"], fastest(result["step_seconds"], "ddp")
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


def _speedup(result: Result, peer: str) -> str:
    seconds = result["step_seconds"]
    return ratio(seconds.get("joint", ()), seconds.get(fastest(seconds, peer), ()))
