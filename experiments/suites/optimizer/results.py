"""A run's folder: its settings, its environment, and tables that grow by a round at a time."""

from __future__ import annotations

import fcntl
import json
import os
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from ascwfbp.solver import Workload
from experiments.harness.driver import write
from experiments.harness.environment import describe_machine
from experiments.harness.trials import PEERS, Cell, Settings
from experiments.suites.optimizer.catalog import EXPERIMENTS
from experiments.workloads.catalog import MODELS

VERSION = 2
CELL = [field.name for field in fields(Cell)]
_NAMES: dict[str, Any] = {"experiment": EXPERIMENTS, "model": MODELS, "peer": PEERS}
_COLUMNS = {
    "trials": ["experiment", *CELL, "round", "peer", "step_seconds"],
    "losses": ["experiment", *CELL, "peer", "step", "loss"],
    "contention": [*CELL[1:], "round", "bytes", "at_once", "seconds", "model_seconds"],
}


class Results:
    def __init__(self, folder: Path, settings: Settings, runs: list[dict[str, Any]]) -> None:
        self.folder, self.settings, self._runs = folder, settings, runs
        self.tables = {name: self._read(name) for name in _COLUMNS}
        self._lock: int | None = None

    @classmethod
    def load(cls, folder: Path) -> Results:
        path = folder / "environment.json"
        if not path.exists():
            raise ValueError(f"{folder} holds no results. Give the --output folder of a run")
        try:
            record = json.loads(path.read_text())
            _check_version(path, record.get("version", 1))
            return cls(folder, Settings(**record["settings"]), list(record["runs"]))
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Use another folder") from None

    @classmethod
    def resume(cls, folder: Path, settings: Settings, options: dict[str, Any]) -> Results:
        """Start a folder, or go on with one that has the same settings. Call `close` after."""
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing to {folder}. Wait for it") from None
            except OSError:
                pass  # Some network file systems have no locks.
            known = (folder / "environment.json").exists()
            results = cls.load(folder) if known else cls(folder, settings, [])
            old, new = asdict(results.settings), asdict(settings)
            if changed := [f"{k} {old[k]}, not {new[k]}" for k in new if old[k] != new[k]]:
                raise ValueError(
                    f"{folder} holds results with {'; '.join(changed)}. "
                    "Use those settings, or another --output folder"
                )
        except BaseException:
            os.close(lock)
            raise
        results._lock = lock
        started = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        results._runs.append({"started": started, "options": options, **describe_machine()})
        results.note_hosts([])
        return results

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def note_hosts(self, machines: list[dict[str, Any]]) -> None:
        self._runs[-1].setdefault("hosts", {}).update({m["host"]: m for m in machines})
        record = {"version": VERSION, "settings": asdict(self.settings), "runs": self._runs}
        text = json.dumps(record, indent=2, default=str) + "\n"
        write(self.folder / "environment.json", text.encode())

    def select(self, table: str, **values: Any) -> pd.DataFrame:
        frame = self.tables[table]
        return frame[_matches(frame, values)]

    def put(self, table: str, rows: list[dict[str, Any]], **key: Any) -> None:
        """Replace the rows that have the key's values, and save the table."""
        frame = self.tables[table]
        common = {"version": VERSION, "target": self.settings.target, "run": len(self._runs)}
        kept = frame[~_matches(frame, key)].to_dict("records")
        frame = self.tables[table] = pd.DataFrame([*kept, *(common | key | row for row in rows)])
        write(self.folder / f"{table}.csv", frame.to_csv(index=False).encode())

    def workload_path(self, cell: Cell) -> Path:
        return self.folder / "workloads" / f"{cell.model}-{cell.ranks}.json"

    def workload(self, cell: Cell) -> Workload:
        return Workload.load(self.workload_path(cell))

    def _read(self, table: str) -> pd.DataFrame:
        path, columns = self.folder / f"{table}.csv", _COLUMNS[table]
        if not path.exists():
            return pd.DataFrame(columns=columns)
        try:
            frame = pd.read_csv(path)
            for name in set(columns) - {"link", *_NAMES}:
                frame[name] = pd.to_numeric(frame[name])
            for name in set(columns) & set(_NAMES):
                if unknown := set(frame[name]) - set(_NAMES[name]):
                    raise ValueError(f"unknown {name} {unknown.pop()}")
            if not frame["link"].astype(str).str.fullmatch(r"[a-z0-9.+]+").all():
                raise ValueError("unknown link")
            versions = set(frame["version"])
        except (ValueError, KeyError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Use another folder") from None
        for version in versions:
            _check_version(path, version)
        return frame


def _matches(frame: pd.DataFrame, values: dict[str, Any]) -> pd.Series:
    return frame[list(values)].eq(pd.Series(values, dtype=object)).all(axis="columns")


def _check_version(path: Path, version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"{path} has version {version!r}, and these scripts read {VERSION}. Use another folder"
        )
