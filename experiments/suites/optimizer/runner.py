"""Measures what a folder still lacks: cell by cell, in interleaved rounds."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from typing import Any

import pandas as pd

from experiments.harness import links
from experiments.harness.driver import progress, write
from experiments.harness.rounds import rotated
from experiments.harness.trials import HOROVOD_FUSION_MIB, PEERS, Cell, Outcome, Trial, TrialError
from experiments.suites.optimizer import sweeps
from experiments.suites.optimizer.catalog import EXPERIMENTS
from experiments.suites.optimizer.ranks import Ranks
from experiments.suites.optimizer.results import Results
from experiments.suites.optimizer.simulator import Simulator
from experiments.workloads.catalog import MODELS, REAL_MODELS

Target = Ranks | Simulator
Wanted = dict[str, list[str]]  # The peers of each experiment that has this cell.
MOST_STEPS = 40
OVERLAPPED_STEPS = 6  # At least, since how much one leaves to the next varies.
# Where the sweeps start. The bucket is for gradients of full size.
FIRST_BUCKET_MIB, FIRST_CYCLE_MS = 20.0, 8.0


class Runner:
    def __init__(self, target: Target, results: Results, rounds: int) -> None:
        self._target, self._results, self._settings = target, results, results.settings
        self._rounds = 1 if isinstance(target, Simulator) else rounds

    def run(self, cells: dict[Cell, Wanted]) -> list[str]:
        """Returns what failed. A failure costs only the rest of its cell."""
        failures = []
        # Cells with the same hosts share a launch.
        ordered = sorted(cells, key=lambda cell: (cell.hosts == 1, -cell.ranks, -cell.hosts))
        for index, cell in enumerate(ordered, start=1):
            where = f"{cell.model or 'contention'}, {cell.link}, {cell.ranks} ranks"
            self._where, began = f"[{index}/{len(cells)}] {where}", time.monotonic()
            try:
                if cell.model:
                    self._train(cell, cells[cell])
                else:
                    self._contend(cell)
                progress(f"{self._where}: done in {time.monotonic() - began:.0f} s")
            except TrialError as error:
                failures.append(f"{where}: {error}")
                progress(f"{self._where}: {error}")
                self._target.close()
        return failures

    def _contend(self, cell: Cell) -> None:
        key = {name: value for name, value in asdict(cell).items() if name != "model"}
        if self._results.select("contention", **key)["round"].nunique() < self._rounds:
            network, rows = self._target.contention(cell, self._rounds)
            for row in rows:
                row["model_seconds"] = links.together_seconds(network, row["bytes"], row["at_once"])
            self._results.put("contention", rows, **key)

    def _train(self, cell: Cell, wanted: Wanted) -> None:
        results = self._results
        if not results.workload_path(cell).exists():
            write(results.workload_path(cell), self._target.workload(cell).to_json().encode())
        if cell.link in links.WIRE_SHARES:
            cell = links.balance(cell, results.workload(cell), self._settings)
        rounds = {number: lacking for number, lacking in self._lacking(cell, wanted) if lacking}
        everyone = {peer for lacking in rounds.values() for p in lacking.values() for peer in p}
        trials = self._choose(cell, [peer for peer in PEERS if peer in everyone], wanted)
        for number, lacking in rounds.items():
            peers = [peer for peer in trials if any(peer in some for some in lacking.values())]
            stage = f"round {number}/{self._rounds}"
            outcomes = {p: self._measure(cell, trials[p], stage) for p in rotated(peers, number)}
            for name, own in lacking.items():
                key = {"experiment": name, **asdict(cell)}
                if cell.model in REAL_MODELS:
                    curves = [(peer, enumerate(outcomes[peer].losses, start=1)) for peer in own]
                    losses = [{"peer": p, "step": n, "loss": x} for p, c in curves for n, x in c]
                    results.put("losses", losses, **key)
                rows = [_row(trials[peer], outcomes[peer]) for peer in outcomes if peer in own]
                results.put("trials", rows, **key, round=number)
        if rounds:
            self._target.keep([])

    def _lacking(self, cell: Cell, wanted: Wanted) -> Iterator[tuple[int, Wanted]]:
        """A round that lacks a peer runs again in full, or its peers would not be interleaved."""
        rows = {
            name: self._results.select("trials", experiment=name, **asdict(cell)) for name in wanted
        }
        last = max(self._rounds, *(n for own in rows.values() for n in own["round"]), 0)
        for number in range(1, last + 1):
            lacking = {}
            for name, own in rows.items():
                peers = {*wanted[name], *own["peer"][own["round"] > 0]}
                due = EXPERIMENTS[name].timed or number == 1
                if due and peers != set(own["peer"][own["round"] == number]):
                    lacking[name] = [peer for peer in PEERS if peer in peers]
            yield number, lacking

    def _choose(self, cell: Cell, peers: list[str], wanted: Wanted) -> dict[str, Trial]:
        """Each peer's trial. All have about the same length, and the swept ones their best."""
        settings, workload = self._settings, self._results.workload(cell)
        seconds = settings.seconds * (2 if cell.model in REAL_MODELS else 1)  # They vary more.
        fitting = round(seconds / links.bound(cell, workload, settings, PEERS["ours"]))
        steps = settings.steps or min(max(fitting, 1), MOST_STEPS)
        if MODELS[cell.model].tensors:
            steps = min(steps, MOST_STEPS // 4)
        trials = {peer: Trial(cell.model, peer, steps) for peer in peers}
        bucket_mib = settings.ddp_bucket_mib or FIRST_BUCKET_MIB * settings.scale
        fusion_mib = HOROVOD_FUSION_MIB * settings.scale_of(cell.model)
        for peer, trial in trials.items():
            if peer == "best-horovod":
                trial = replace(trial, bucket_mib=fusion_mib, cycle_ms=FIRST_CYCLE_MS)
                trial = self._sweep(cell, trial, wanted)
            elif peer.startswith("best-ddp"):
                trial = replace(trial, bucket_mib=bucket_mib, batched_copy=True)
                trial = trial if settings.ddp_bucket_mib else self._sweep(cell, trial, wanted)
            elif peer == "zero" or peer.startswith("best-"):
                ddp = trials.get("best-ddp", replace(trial, bucket_mib=bucket_mib))
                trial = replace(ddp, peer=peer)
            elif PEERS[peer].overlap and not settings.steps:
                trial = replace(trial, steps=max(steps, OVERLAPPED_STEPS))
            trials[peer] = trial
        if trials:
            self._target.keep(trials.values())
        return trials

    def _sweep(self, cell: Cell, start: Trial, wanted: Wanted) -> Trial:
        """The settings that the cell's earlier rounds had, or else the winner of a sweep."""
        earlier = self._results.select("trials", **asdict(cell), peer=start.peer)
        for row in earlier[earlier["round"] > 0].to_dict("records"):
            return Trial(
                **{f.name: row[f.name] for f in fields(Trial) if pd.notna(row.get(f.name))}
            )
        rows = []

        def measure(trial: Trial) -> float:
            trial = replace(trial, steps=max(trial.steps // 2, 1))
            rows.append(_row(trial, self._measure(cell, trial, "sweep")))
            return float(rows[-1]["step_seconds"])

        if start.peer.startswith("best-ddp"):
            best = sweeps.tune_ddp(start, measure, any(links.conditions(cell.link)))
        else:
            best = sweeps.tune_horovod(start, measure)
        key = {"experiment": next(iter(wanted)), **asdict(cell), "round": 0, "peer": start.peer}
        self._results.put("trials", rows, **key)
        return best

    def _measure(self, cell: Cell, trial: Trial, stage: str) -> Outcome:
        outcome = self._target.run(cell, trial)
        if isinstance(self._target, Ranks):
            size = f" at {trial.bucket_mib:g} MiB" if trial.bucket_mib else ""
            cycle = f" and {trial.cycle_ms:g} ms" if trial.cycle_ms else ""
            took = f"{outcome.step_seconds * 1e3:.0f} ms"
            progress(f"{self._where}: {stage}, {trial.peer}{size}{cycle}: {took}")
        return outcome


def _row(trial: Trial, outcome: Outcome) -> dict[str, Any]:
    return asdict(trial) | {name: v for name, v in asdict(outcome).items() if name != "losses"}
