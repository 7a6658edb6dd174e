"""Compares chosen layouts with DDP, the expert layout and one process, and times the planner."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ascwfbp.base.files import write_whole
from ascwfbp.commands.units import parse_bandwidth
from experiments.harness.environment import describe_machine
from experiments.suites import layout_planning
from experiments.tables.layouts import Result, tables
from experiments.workloads.layouts import MODELS

PARTS = ("speed", "ranking", "planning", "matmul")
LAUNCH_SECONDS = 1800
# Otherwise glibc returns freed tensors, and a variant's page faults depend on which ran before it.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.layouts", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="ranking includes speed")
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--hosts", nargs="+", type=int, choices=(2, 4, 8), default=(2, 4))
    add("--rate", default="1gbit")
    add("--rounds", type=int, default=5)
    add("--steps", type=int, default=4, help="timed in each round")
    add("--output", type=Path, default=Path("results/layouts.json"))
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("give at least one round and one step")
    saved: Result = {"kind": "layouts", "version": 1, "machine": describe_machine()}
    saved |= {"cells": [], "planning": [], "matmul": []}

    def keep(part: str, rows: list[Result]) -> None:
        saved[part] += rows
        write_whole(args.output, json.dumps(saved, indent=1).encode())

    try:
        rate = round(8 * parse_bandwidth(args.rate, "--rate"))
        args.output.parent.mkdir(parents=True, exist_ok=True)
        for hosts in args.hosts if {"speed", "ranking"} & {*args.parts} else ():
            for model in args.models:
                keep("cells", [_launch(model, hosts, rate, args)])
        if "planning" in args.parts:
            keep("planning", layout_planning.time_commands(args.rounds))
        if "matmul" in args.parts:
            keep("matmul", layout_planning.matmul_bytes())
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {error}")
    print(tables(saved))


def _launch(model: str, hosts: int, rate: int, args: argparse.Namespace) -> Result:
    ranking = "ranking" in args.parts and hosts > 2  # Two devices have too few plans by rule.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answer.json")
        fields = {"model": model, "rate": rate, "ranking": ranking, "path": str(path)}
        fields |= {"rounds": args.rounds, "steps": args.steps}
        path.write_text(json.dumps(fields))
        testbed = [sys.executable, "-m", "ascwfbp", "testbed", "--hosts", str(hosts), "--"]
        command = [*testbed, sys.executable, "-m", "experiments.suites.layouts", str(path)]
        subprocess.run(
            command,
            cwd=layout_planning.ROOT,
            env=os.environ | KEEP_MEMORY,
            stdout=sys.stderr,
            check=True,
            timeout=LAUNCH_SECONDS,
        )
        result: Result = json.loads(path.read_text())
        return result


if __name__ == "__main__":
    main()
