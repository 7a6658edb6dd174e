"""The benchmark's raw results on disk."""

from __future__ import annotations

import csv
import io
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import psutil

from experiments.trials import Record


def write_records(folder: Path, records: Sequence[Record]) -> None:
    rows = [
        {"round": record.round, **asdict(record.trial), **asdict(record.outcome)}
        for record in records
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    _replace(folder / "trials.csv", text.getvalue())


def write_environment(folder: Path, options: dict[str, object]) -> None:
    cpus = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    environment = {
        "options": options,
        "cpu": cpus[0].partition(":")[2].strip() if cpus else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "load_at_start": os.getloadavg()[0],
        "system": platform.platform(),
        "python": sys.version,
        "packages": {name: _version(name) for name in ("ascwfbp", "torch", "horovod", "mpi4py")},
        "mpi": _first_line("mpirun", "--version"),
        "commit": _first_line("git", "describe", "--always", "--dirty"),
    }
    _replace(folder / "environment.json", json.dumps(environment, indent=2, default=str) + "\n")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _first_line(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    here = Path(__file__).parent
    done = subprocess.run(command, cwd=here, capture_output=True, text=True, timeout=30)
    return done.stdout.partition("\n")[0] or None


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text)
    partial.replace(path)
