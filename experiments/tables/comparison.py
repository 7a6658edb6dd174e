"""One cell's rounds, and the ratios that follow from them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

import pandas as pd

from ascwfbp.solver import Workload
from experiments.harness import links
from experiments.harness.trials import PEERS, Cell, Settings
from experiments.suites.optimizer.results import CELL, Results
from experiments.tables.markdown import ratio
from experiments.workloads.catalog import MODELS

# Each group counts as its fastest member: a sweep's winner can lose to the default.
RIVALS = {
    "stock Horovod": ("horovod-gloo", "horovod-mpi"),
    "the best Horovod": ("best-horovod", "horovod-gloo", "horovod-mpi"),
    "the best DDP": ("best-ddp", "ddp"),
    "DDP's fp16 hook": ("best-ddp-fp16",),
    "the best peer": tuple(
        n for n, peer in PEERS.items() if peer.library not in ("ascwfbp", "none")
    ),
}


@dataclass(frozen=True)
class Comparison:
    cell: Cell
    rows: pd.DataFrame  # One for each peer and round.
    workload: Workload
    settings: Settings

    @property
    def title(self) -> str:
        return MODELS[self.cell.model].title

    @property
    def link(self) -> str:
        rate, (cap, delay) = self.cell.bits_per_second, links.conditions(self.cell.link)
        words = f"{rate / 1e9:.3g} Gb/s" if rate else "loopback"
        return words + f", {cap} a flow" * bool(cap) + f", {delay} away" * bool(delay)

    @property
    def peers(self) -> list[str]:
        return [peer for peer in PEERS if (self.rows["peer"] == peer).any()]

    @property
    def alone_seconds(self) -> float:
        return self.workload.compute_seconds + self.workload.update_seconds

    @property
    def wire_seconds(self) -> float:
        return links.network_of(self.cell, self.settings).link(self.workload.bytes)

    def values(self, peer: str, column: str = "step_seconds") -> list[float]:
        """A figure in each round that has it."""
        return list(self.rows[column][self.rows["peer"] == peer].dropna())

    def median(self, peer: str, column: str = "step_seconds") -> float:
        return median(self.values(peer, column) or [float("nan")])

    def fastest(self, peers: Iterable[str]) -> str | None:
        return min(filter(self.values, peers), key=self.median, default=None)

    def bound(self, peer: str) -> float:
        return links.bound(self.cell, self.workload, self.settings, PEERS[peer])

    def tuning_seconds(self, peer: str) -> float:
        """What the first steps took beyond as many settled ones."""
        settled = self.median(peer, "setup_steps") * self.median(peer)
        return self.median(peer, "setup_seconds") - settled


def comparisons(results: Results, experiment: str) -> list[Comparison]:
    rows = results.select("trials", experiment=experiment)
    found = []
    for values, own in rows[rows["round"] > 0].groupby(CELL):
        model, link, *numbers = values
        cell = Cell(model, link, *map(int, numbers))
        found.append(
            Comparison(cell, own.sort_values("round"), results.workload(cell), results.settings)
        )

    def place(one: Comparison) -> tuple[float, int, int]:
        slowness = -links.WIRE_SHARES.get(one.cell.link, one.cell.bits_per_second)
        return slowness, list(MODELS).index(one.cell.model), one.cell.ranks

    return sorted(found, key=place)


def speedup(cells: Sequence[Comparison], peer: str, rivals: Sequence[str]) -> str:
    """Over each cell's fastest rival, as a geometric mean."""
    ours = [cell.values(peer) for cell in cells]
    theirs = [cell.values(cell.fastest(rivals) or "") for cell in cells]
    if not all(ours) or not all(theirs):
        return ""
    value = geometric_mean(map(median, theirs)) / geometric_mean(map(median, ours))
    our_rounds, their_rounds = (
        [geometric_mean(one_round) for one_round in zip(*side, strict=False)]
        for side in (ours, theirs)
    )
    return ratio(our_rounds, their_rounds, value)


def loss_curves(results: Results, experiment: str, cell: Cell) -> pd.DataFrame:
    """A column for each peer that sums exactly, over the steps that at least two of them took."""
    rows = results.select("losses", experiment=experiment, **vars(cell))
    exact = [name for name, peer in PEERS.items() if peer.wire == "exact" and name != "alone"]
    rows = rows[rows["peer"].isin(exact)].fillna({"loss": math.inf})
    return rows.pivot(index="step", columns="peer", values="loss").dropna(thresh=2)


def loss_difference(curves: pd.DataFrame) -> float:
    """The widest gap between the peers at any step, over the largest loss. Infinite if that is."""
    gaps = (curves.max(axis=1) - curves.min(axis=1)) / curves.abs().max(axis=None)
    return float(gaps.fillna(math.inf).max())
