"""Each experiment's figure."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any, TypeVar

import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.harness.trials import PEERS
from experiments.tables import markdown, studies
from experiments.tables.comparison import Comparison
from experiments.tables.peers import Cells

T = TypeVar("T")
COLOURS = {
    "horovod": ("#e6550d", "#fd8d3c", "#fdbe85"),
    "ddp": ("#a1d99b", "#31a354", "#006d2c", "#c7e9c0", "#74c476", "#41ab5d", "#00441b"),
    "fsdp2": ("#8c6d31",),
    "zero": ("#bd9e39",),
    "ascwfbp": (
        *("#d62728", "#e377c2", "#f7b6d2", "#9467bd", "#2ca02c", "#bcbd22", "#ff7f0e"),
        *("#1f77b4", "#9ecae1", "#08306b", "#17becf", "#ce6dbd", "#7b4173", "#ad494a", "#393b79"),
        *("#6b6ecf", "#9c9ede", "#5254a3", "#a55194", "#de9ed6", "#843c39"),
    ),
    "none": ("#969696",),
}
MOST_COLUMNS = 6


def _colour(peer: str) -> str:
    library = PEERS[peer].library
    return COLOURS[library][[p for p in PEERS if PEERS[p].library == library].index(peer)]


def _panels(figure: Figure, items: Sequence[T], columns: int = 0) -> Iterator[tuple[Axes, T]]:
    """A panel for each item, and then one legend for them all."""
    columns = min(columns or len(items), MOST_COLUMNS)
    rows = -(-len(items) // columns)
    figure.set_size_inches(max(2.9 * columns, 9), 2.7 * rows + 1.4)
    entries: dict[str, Artist] = {}
    for index, item in enumerate(items):
        axes = figure.add_subplot(rows, columns, index + 1)
        yield axes, item
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    below: Any = "outside lower center"  # Missing from matplotlib's own types.
    figure.legend(entries.values(), entries, loc=below, ncols=4, frameon=False)


def _cell_panels(figure: Figure, cells: Cells) -> Iterator[tuple[Axes, Comparison]]:
    for axes, cell in _panels(figure, cells, len({cell.cell.model for cell in cells})):
        axes.set_title(f"{cell.title}\n{cell.link}, {cell.cell.ranks} ranks", fontsize=10)
        axes.set(xticks=[], ylabel="ms per step")
        yield axes, cell


def _bars(axes: Axes, cell: Comparison, column: str = "step_seconds", unit: float = 1e3) -> None:
    for place, peer in enumerate(cell.peers):
        values = [value * unit for value in cell.values(peer, column)]
        middle = median(values)
        spread = [[middle - min(values)], [max(values) - middle]]
        axes.bar(place, middle, yerr=spread, color=_colour(peer), label=PEERS[peer].title)


def steps(figure: Figure, cells: Cells) -> None:
    for axes, cell in _cell_panels(figure, cells):
        _bars(axes, cell)
        axes.axhline(cell.bound("ours") * 1e3, color="black", ls="--", label="Same-step bound")
        if any(PEERS[peer].overlap for peer in cell.peers):
            seconds = cell.bound("ours-overlap")
            axes.axhline(seconds * 1e3, color="black", ls=":", label="Overlap bound")


def paper(figure: Figure, cells: Cells) -> None:
    for axes, cell in _cell_panels(figure, cells):
        _bars(axes, cell)
        places = range(len(cell.peers))
        axes.bar(places, cell.alone_seconds * 1e3, color="#d9d9d9", label="Compute")
        published = studies.PAPER_EXPOSED.get(cell.cell.model, ())
        for peer, exposed in zip(studies.PAPER_PEERS, published, strict=False):
            if peer in cell.peers:
                step = (studies.paper_compute_seconds(cell) + exposed) * 1e3
                axes.plot(cell.peers.index(peer), step, "kD", label="The paper, on 32 GPUs")


def memory(figure: Figure, cells: Cells) -> None:
    for axes, cell in _cell_panels(figure, cells):
        _bars(axes, cell, "state_bytes", 1e-6)
        axes.set_ylabel("MB on the largest rank")


def _lines(
    axes: Axes,
    cells: Cells,
    x: Callable[[Comparison], float],
    y: Callable[[Comparison, str], list[float]],
) -> None:
    for peer in dict.fromkeys(peer for cell in cells for peer in cell.peers if peer != "alone"):
        points = [(x(cell), median(y(cell, peer)) * 1e3) for cell in cells if y(cell, peer)]
        style: dict[str, Any] = {"color": _colour(peer), "label": PEERS[peer].title}
        axes.plot([p[0] for p in points], [p[1] for p in points], "o-", **style)


def scaling(figure: Figure, cells: Cells) -> None:
    names = list(dict.fromkeys((cell.title, cell.cell.link) for cell in cells))
    for axes, name in _panels(figure, names, len({title for title, _ in names})):
        own = [cell for cell in cells if (cell.title, cell.cell.link) == name]
        _lines(axes, own, lambda cell: cell.cell.ranks, Comparison.values)
        axes.set(xscale="log", yscale="log", xlabel="Ranks", ylabel="ms per step")
        axes.set_title(f"{own[0].title}, {own[0].link}", fontsize=10)
        ranks = [cell.cell.ranks for cell in own]
        axes.set_xticks(ranks, map(str, ranks))
        axes.set_xticks([], minor=True)


def tensors(figure: Figure, cells: Cells) -> None:
    for axes, link in _panels(figure, list(dict.fromkeys(cell.link for cell in cells))):
        own = [cell for cell in cells if cell.link == link]
        _lines(axes, own, lambda cell: len(cell.workload.gradients), studies.added_cpu_seconds)
        axes.set(xlabel="Tensors", ylabel="Added processor ms per step", xlim=0, ylim=0)


def losses(figure: Figure, curves: Sequence[tuple[Comparison, pd.DataFrame]]) -> None:
    for axes, (cell, frame) in _panels(figure, curves, min(len(curves), 4)):
        peers = [peer for peer in PEERS if peer in frame]
        for index, peer in enumerate(peers):  # Ever thinner, or equal curves would hide each other.
            width = 1.3 * (len(peers) - index)
            axes.plot(frame[peer], color=_colour(peer), lw=width, label=PEERS[peer].title)
        axes.set(xlabel="Step", ylabel="Loss")
        axes.locator_params(axis="x", integer=True)
        axes.set_title(f"{cell.title}, {cell.link}", fontsize=10)


def contention(figure: Figure, rows: pd.DataFrame) -> None:
    for axes, ((link, ranks), own) in _panels(figure, list(rows.groupby(["link", "ranks"]))):
        for index, (count, points) in enumerate(own.groupby("at_once")):
            curve = points.groupby("bytes")[["seconds", "model_seconds"]].median() * 1e3
            colour = colormaps["tab10"](index)
            axes.plot(curve["model_seconds"], color=colour, label=f"{count} at once, model")
            if curve["seconds"].notna().any():
                axes.plot(curve["seconds"], "o", color=colour, label=f"{count} at once, measured")
        axes.set(xscale="log", yscale="log", ylabel="ms until all have ended")
        axes.set(xlabel="Size of each", title=f"{link}, {ranks} ranks")
        axes.set_xticks(curve.index, map(markdown.size, curve.index))
        axes.set_xticks([], minor=True)
