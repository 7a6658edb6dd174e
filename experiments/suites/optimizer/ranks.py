"""The target that measures: real ranks, on the testbed or on a cluster."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from ascwfbp.solver import Network, Workload
from experiments.harness.cluster import Cluster, Launch
from experiments.harness.driver import progress
from experiments.harness.links import conditions
from experiments.harness.trials import PEERS, Cell, Outcome, Trial, TrialError
from experiments.suites.optimizer.results import Results


class Ranks:
    """Keeps a set of ranks up for each launcher, for as long as the cells' hosts stay the same."""

    def __init__(self, launch: Callable[[Cell, str], Launch], results: Results) -> None:
        self._launch, self._results = launch, results
        self._clusters: dict[str, Cluster] = {}
        self._cells: dict[str, Cell] = {}

    def workload(self, cell: Cell) -> Workload:
        what = f"{cell.model} without communication"
        return Workload.from_json(self._on(cell).ask("workload", what, model=cell.model)[0])

    def contention(self, cell: Cell, rounds: int) -> tuple[Network, list[dict[str, Any]]]:
        answer = self._on(cell).ask("contention", "the contention curve", rounds=rounds)[0]
        return Network.from_json(answer["network"]), answer["rows"]

    def run(self, cell: Cell, trial: Trial) -> Outcome:
        """The slowest rank's outcome, with the largest state, and mean losses and CPU time."""
        what = f"{trial.peer} on {trial.model}"
        answers = self._on(cell, PEERS[trial.peer].launcher).ask("trial", what, trial=asdict(trial))
        sums = [answer["weight_sum"] for answer in answers]
        replicated = PEERS[trial.peer].library not in ("none", "fsdp2")
        if replicated and not all(math.isclose(total, sums[0], rel_tol=1e-6) for total in sums):
            raise TrialError(f"the ranks' weights differ after {what}: their sums are {sums}")
        return replace(
            Outcome(**max(answers, key=lambda answer: answer["step_seconds"])),
            cpu_seconds=fmean(answer["cpu_seconds"] for answer in answers),
            state_bytes=max(answer["state_bytes"] for answer in answers),
            losses=[fmean(step) for step in zip(*(a["losses"] for a in answers), strict=True)],
        )

    def keep(self, trials: Iterable[Trial]) -> None:
        kept = [asdict(trial) for trial in trials]
        for cluster in self._clusters.values():
            cluster.ask("keep", "the end of some jobs", trials=kept)

    def close(self) -> None:
        self._cells.clear()
        while self._clusters:
            self._clusters.popitem()[1].close()

    def _on(self, cell: Cell, launcher: str = "gloo") -> Cluster:
        if any(_testbed(other) != _testbed(cell) for other in self._cells.values()):
            self.close()
        if launcher not in self._clusters:
            progress(f"starting {cell.ranks} ranks under horovodrun --{launcher}")
            cluster = Cluster(self._launch(cell, launcher), self._results.settings)
            self._clusters[launcher] = cluster
            self._results.note_hosts(cluster.machines)
        elif self._cells[launcher].bits_per_second != cell.bits_per_second:
            self._clusters[launcher].ask(
                "shape", "shaping", hosts=cell.hosts, bits_per_second=cell.bits_per_second
            )
        self._cells[launcher] = cell
        return self._clusters[launcher]


def _testbed(cell: Cell) -> tuple[object, ...]:
    """What cannot change while the ranks are up."""
    return cell.ranks, cell.hosts, conditions(cell.link)
