"""A folder's results as Markdown and as plots. It measures nothing."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from experiments.harness.driver import write
from experiments.harness.trials import Settings
from experiments.suites.optimizer.catalog import EXPERIMENTS
from experiments.suites.optimizer.results import Results
from experiments.tables import markdown, studies
from experiments.tables.comparison import Comparison, comparisons, loss_curves, loss_difference
from experiments.tables.peers import against_peers, doors, label
from experiments.workloads.catalog import PAPER_MODELS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LOSS_TOLERANCE = 1e-3


def publish(results: Results, names: Sequence[str]) -> str:
    """Write each experiment's NAME.md and NAME.png into the folder, and return all the text."""
    sections = {name: _section(results, name) for name in names}
    for name, text in sections.items():
        if text:
            write(results.folder / f"{name}.md", text.encode() + b"\n")
    return "\n\n".join(filter(None, sections.values())) or "No round has finished yet."


def disagreements(results: Results, names: Sequence[str]) -> list[str]:
    return [
        f"in {name}, the peers' losses on {cell.cell.model} at {cell.link} differ by {gap:.1e}"
        for name in names
        for cell, curves in _curves(results, name)
        if (gap := loss_difference(curves)) > LOSS_TOLERANCE
    ]


def _section(results: Results, name: str) -> str:
    from experiments.tables import plots  # matplotlib is slow to load.

    tabulate, draw = {
        "contention": (studies.contention, plots.contention),
        "paper": (studies.paper, plots.paper),
        "networks": (studies.networks, plots.steps),
        "doors": (doors, plots.steps),
        "ablations": (studies.ablations, plots.steps),
        "scaling": (studies.scaling, plots.scaling),
        "memory": (studies.memory, plots.memory),
        "tensors": (studies.tensors, plots.tensors),
    }.get(name, (against_peers, plots.steps))
    data: Any = results.tables[name] if name == "contention" else comparisons(results, name)
    if not len(data):
        return ""
    rows = data if name == "contention" else pd.concat(cell.rows for cell in data)
    title, source = EXPERIMENTS[name].title, _source(results.settings, rows)
    parts = [f"## {title}", " ".join(filter(None, [source, _spread(results, rows)]))]
    parts += tabulate(data)
    _save(results, name, f"{title}\n{source}", draw, data)
    if EXPERIMENTS[name].timed and (curves := _curves(results, name)):
        parts.append(_loss_table(curves))
        _save(results, f"{name}-losses", "Loss curves of the real jobs", plots.losses, curves)
    return "\n\n".join(filter(None, parts))


def _source(settings: Settings, rows: pd.DataFrame) -> str:
    if settings.target == "simulator":
        return "Simulated: the cost model on the paper's network, scaled as a ring."
    where = "the testbed" if settings.target == "testbed" else "a cluster"
    if settings.device == "cuda":
        return f"Measured on {where}, on GPUs."
    replays = settings.batch is None and set(rows.get("model", ())) & set(PAPER_MODELS)
    how = f" The paper's models are CPU replays at {settings.scale:g} of their size." * bool(
        replays
    )
    return f"Measured on {where}, without GPUs or NCCL.{how}"


def _spread(results: Results, rows: pd.DataFrame) -> str:
    if results.settings.target == "simulator":
        return ""
    if (rounds := rows["round"].max()) == 1:
        return "One round, so the spread is unknown."
    fewest = rows.groupby([c for c in ("model", "link", "ranks") if c in rows])["round"].max().min()
    return f"Medians (least-most) of {markdown.span([fewest, rounds])} interleaved rounds."


def _curves(results: Results, name: str) -> list[tuple[Comparison, pd.DataFrame]]:
    found = [(cell, loss_curves(results, name, cell.cell)) for cell in comparisons(results, name)]
    return [(cell, curves) for cell, curves in found if len(curves.columns) > 1]


def _loss_table(found: Sequence[tuple[Comparison, pd.DataFrame]]) -> str:
    rows = [
        {
            **label(cell),
            "Peers": len(curves.columns),
            "Steps": len(curves),
            "First loss": f"{curves.iloc[0].mean():.4f}",
            "Last loss": f"{curves.iloc[-1].mean():.4f}",
            "Widest relative gap": f"{loss_difference(curves):.1e}",
            "Agree": "yes" if loss_difference(curves) <= LOSS_TOLERANCE else "**no**",
        }
        for cell, curves in found
    ]
    return f"The peers' loss curves:\n\n{markdown.table(rows)}"


def _save(
    results: Results, name: str, title: str, draw: Callable[[Figure, Any], None], data: Any
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    draw(figure, data)
    figure.suptitle(title, fontsize=10, wrap=True)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    write(results.folder / f"{name}.png", image.getvalue())
