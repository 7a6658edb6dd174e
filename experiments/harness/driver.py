"""The driver's side of a suite that has one launch for each of its results."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ascwfbp.base.files import write_whole
from experiments.harness.environment import ROOT, describe_machine
from experiments.harness.launches import testbed_command

Result = dict[str, Any]
LAUNCH_SECONDS = 3600


def progress(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr, flush=True)


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, data)


def launch(suite: str, hosts: int, request: Result, rate: str = "1gbit", **variables: str) -> Any:
    """What a suite's `main(**request)` returns on rank 0 of a new testbed."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        rank = [sys.executable, "-m", f"experiments.suites.{suite}", json.dumps(request)]
        subprocess.run(
            [*testbed_command(hosts, rate), *rank, str(answer)],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=sys.stderr,  # Standard output is for the tables.
            check=True,
            timeout=LAUNCH_SECONDS,
        )
        return json.loads(answer.read_text())


def new_record(kind: str, **fields: Any) -> Result:
    return {"kind": kind, "version": 1, "machine": describe_machine(), **fields}


def save(path: Path, record: Result) -> None:
    write(path, json.dumps(record, indent=1).encode())


def collect(
    path: Path,
    record: Result,
    parts: Iterable[tuple[str, list[Result]]],
    tables: Callable[[Result], str],
) -> int:
    """Add each part to its list in the record, and save. A failure loses no finished part."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # A bad path fails before the first launch.
        for name, results in parts:
            record[name] += results
            save(path, record)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        print(tables(record))
    return 0
