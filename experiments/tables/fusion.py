"""The fusion suite's results as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean, median

from experiments.harness.driver import Result
from experiments.tables.markdown import Row, fastest, milliseconds, ratio, table
from experiments.workloads.catalog import TRANSFORMERS

OURS = {"wrapper": "The wrapper", "overlap": "`overlap=`"}
DDPS = {"ddp": "DDP", "compiled ddp": "Compiled DDP"}


def tables(results: Sequence[Result]) -> str:
    if not all("wrapper" in result["facts"] for result in results):
        return table([_estimators(result) for result in results])
    means = {
        title: f"{geometric_mean(_gain(result, name) for result in results):.2f}x"
        for name, title in OURS.items()
        if results
    }
    gains = [*map(_gains, results), {"Model": "Geometric mean", **means}]
    return "\n\n".join(map(table, ([*map(_steps, results)], gains, [*map(_costs, results)])))


def _head(result: Result) -> dict[str, object]:
    return {"Model": TRANSFORMERS[result["model"]].title}


def _best(result: Result, *prefixes: str) -> list[float]:
    seconds: dict[str, list[float]] = result["step_seconds"]
    return seconds[fastest(seconds, *prefixes)]


def _gain(result: Result, name: str) -> float:
    return median(_best(result, *DDPS)) / median(_best(result, name))


def _ran(facts: Result) -> str:
    kept = facts.get("kept", "failed to compile")
    return f"{facts['regions']} regions" if kept == "regions" else str(kept)


def _steps(result: Result) -> Row:
    row = _head(result) | {"Gb/s": f"{result['bits_per_second'] / 1e9:.2f}"}
    titles = DDPS | OURS | {"eager": "`overlap=`, not compiled"}
    return row | {title: milliseconds(*_best(result, name)) for name, title in titles.items()}


def _gains(result: Result) -> Row:
    peer, facts = _best(result, *DDPS), result["facts"]
    return _head(result) | {
        title: f"{ratio(_best(result, name), peer)}, {_ran(facts[name])}"
        for name, title in OURS.items()
    }


def _costs(result: Result) -> Row:
    """Seconds that the first steps lose, and how far any loss is from DDP's."""
    facts, titles = result["facts"], {"torch.compile": "`torch.compile` alone"} | OURS
    row = {f"{title}, s": f"{facts[name]['extra_seconds']:.0f}" for name, title in titles.items()}
    plain = facts[fastest(result["step_seconds"], "ddp")]["losses"]
    error = max(abs(a - b) for n in OURS for a, b in zip(facts[n]["losses"], plain, strict=False))
    return _head(result) | row | {"Losses differ by": f"{error:.1e}"}


def _estimators(result: Result) -> Row:
    row = _head(result)
    for name, seconds in result["step_seconds"].items():
        regions = result["facts"][name]["regions"]
        row[f"`{name.partition(':')[2]}`"] = f"{milliseconds(*seconds)}, {regions} regions"
    return row
