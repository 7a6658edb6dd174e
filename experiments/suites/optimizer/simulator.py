"""The target that measures nothing: the solver's cost model, on the paper's network."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from ascwfbp import solver
from ascwfbp.solver import Network, Workload
from experiments.harness import links
from experiments.harness.trials import DDP_BUCKET_MIB, PEERS, Cell, Outcome, Settings, Trial
from experiments.workloads.catalog import replayed_workload

DDP_LANES = 2  # Gloo's worker threads.
# The model has no Horovod, FSDP2 or ZeRO, sees DDP as plain buckets, and has no update to shard.
MODELLED_PEERS = [
    name
    for name, peer in PEERS.items()
    if peer.library in ("ascwfbp", "ddp", "none") and not (peer.horovod or peer.shard or peer.door)
]


class Simulator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def workload(self, cell: Cell) -> Workload:
        return replayed_workload(cell.model, self._settings.scale)

    def contention(self, cell: Cell, rounds: int) -> tuple[Network, list[dict[str, Any]]]:
        rows = [
            {"round": 1, "bytes": size, "at_once": count, "seconds": None}
            for size in links.MESSAGE_BYTES
            for count in links.AT_ONCE
        ]
        return links.network_of(cell, self._settings), rows

    def run(self, cell: Cell, trial: Trial) -> Outcome:
        workload, network = self.workload(cell), links.network_of(cell, self._settings)
        peer = PEERS[trial.peer]
        if peer.library == "none":
            return Outcome(workload.compute_seconds)
        if peer.library == "ddp":
            size = (trial.bucket_mib or DDP_BUCKET_MIB * self._settings.scale) * 2**20
            schedule = solver.solve(workload, network, f"buckets:{math.ceil(size)}", DDP_LANES)
        elif peer.overlap:
            schedule = solver.solve_cycle(workload, network)
        else:
            schedule = solver.solve(workload, network, self._settings.strategy(peer), peer.lanes)
        return Outcome(
            schedule.step_seconds or 0.0,
            transfers=len(schedule.transfers),
            lanes=schedule.lanes,
            strategy=schedule.strategy,
        )

    def keep(self, trials: Iterable[Trial]) -> None:
        """It holds no jobs."""

    def close(self) -> None:
        """It holds no ranks."""
