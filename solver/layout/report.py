"""A plan as text."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from tabulate import tabulate

from ascwfbp.base.text import abridged, count_text, size_text, visible
from ascwfbp.solver.layout.comparison import CHOSEN, DATA, EXPERT, Comparison, Layer, compare
from ascwfbp.solver.layout.formulas import Formulas, formulas
from ascwfbp.solver.layout.graph import Graph
from ascwfbp.solver.layout.plan import Plan
from ascwfbp.solver.layout.prices import Machine

MOST_ROWS = 80
LEGEND = [
    "For each mesh axis: the loop that it splits, or - for none. Weights are stored Split on a",
    "dimension or Broadcast; + marks an all-reduce of the gradient during backward.",
]
SHARDED_LEGEND = [
    "Until backward, activations are kept, recomputed, or left to the model's own checkpointing.",
    "Gathered weights are kept, or freed and gathered again.",
]

T = TypeVar("T", bound=Hashable)


def layout_report(
    graph: Graph,
    plan: Plan,
    per_node: int = 1,
    machine: Machine | None = None,
    memory: float | None = None,
) -> str:
    """Totals, then each layer, beside data parallelism and the expert layout."""
    comparison = compare(graph, plan, per_node, machine, memory)
    shape = f"a mesh of {_mesh(plan.mesh)}"
    if plan.stages > 1:
        shape = f"{plan.stages} stages, each {shape}, with {plan.micro_batches} micro-batches"
    elif plan.blocks is not None:
        shape = f"fully sharded, in {count_text(len(plan.blocks), 'block')}"
    lines = [f"{count_text(plan.devices, 'device')}: {shape}", f"Search: {visible(plan.search)}"]
    lines += ["", *_totals(comparison, memory), "", *_layers(comparison, plan)]
    lines += LEGEND if plan.blocks is None else SHARDED_LEGEND
    if plan.blocks is not None and (mixer := graph.mixed_by(plan.split_batch)):
        lines += ["", f"Each device runs the whole batch, as {visible(mixer)} may mix its samples."]
    if unknown := comparison.unknown_operators:
        listed = ", ".join(f"{visible(name)} (x{count})" for name, count in unknown.items())
        lines += ["", f"Unknown operators, which run whole on every device: {listed}"]
    return "\n".join(lines)


def formulas_text(graph: Graph, plan: Plan) -> str:
    def lines(each: Formulas) -> tuple[str, ...]:
        symbols = ", ".join(f"{name}={value}" for name, value in each.symbols.items())
        return (
            f"  computation     {each.computation}",
            f"  communication   {each.communication}",
            f"  redistribution  {each.redistribution}",
            f"  where           {symbols}",
        )

    folded = _folded((each.layer, lines(each)) for each in formulas(graph, plan))
    heading = "For each device, in flops and elements; p_x is the number of parts of x:"
    return "\n".join([heading, *(line for name, rest in folded for line in (name, *rest))])


def _totals(comparison: Comparison, memory: float | None) -> list[str]:
    timed = comparison.totals[CHOSEN].seconds is not None
    rows = [["Predicted for a device", "Mesh", "Sent in a step", "Memory", "Step" * timed, ""]]
    for name, total in comparison.totals.items():
        sizes = map(size_text, (total.sent_bytes, total.memory_bytes))
        step = "" if total.seconds is None else _time(total.seconds)
        over = round(total.memory_bytes - memory) if memory else 0
        note = f"{size_text(over)} too much" if over > 0 else ""
        rows.append([name, _mesh(total.mesh), *sizes, step, note])
    return _table(rows, 2)


def _layers(comparison: Comparison, plan: Plan) -> list[str]:
    staged = plan.stages > 1
    choices = ["Splits", "Stored"] if plan.blocks is None else ["Activations", "Weights"]
    head = ["Layer", "Stage" * staged, *choices, "Sent", "Memory"]
    rows = [[*head, "Data: sent", "memory", "Expert: sent", "memory"]]
    cells = [(layer.name, _cells(layer, staged)) for layer in comparison.layers]
    rows += [[name, *rest] for name, rest in _folded(cells)]
    return abridged(_table(rows, 4), MOST_ROWS, "rows")


def _cells(layer: Layer, staged: bool) -> tuple[str, ...]:
    amounts = layer.sent_bytes, layer.memory_bytes
    sizes = [size_text(by_plan[name]) for name in (CHOSEN, DATA, EXPERT) for by_plan in amounts]
    return str(layer.stage) * staged, " ".join(layer.splits), " ".join(layer.stored), *sizes


def _folded(rows: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """Layers that differ only in their numbers share a row."""
    names: dict[tuple[str, T], list[str]] = {}
    for name, rest in rows:
        names.setdefault((re.sub(r"\b\d+\b", "*", name), rest), []).append(name)
    return [
        (visible(alike[0] if len(alike) == 1 else f"{pattern} (x{len(alike)})"), rest)
        for (pattern, rest), alike in names.items()
    ]


def _table(rows: list[list[str]], left: int) -> list[str]:
    """The first `left` columns are aligned left. Empty columns are dropped."""
    kept = [at for at, column in enumerate(zip(*rows, strict=True)) if any(column)]
    sides = ["left" if at < left else "right" for at in kept]
    cells = [[row[at] for at in kept] for row in rows]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True).splitlines()


def _mesh(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
