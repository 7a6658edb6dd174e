"""Compares the joint search with its peers on two hosts of the testbed."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ascwfbp.base.files import write_whole
from experiments.harness.environment import describe_machine
from experiments.tables.fusion import Result, tables
from experiments.workloads.fusion import MODELS

VARIANTS = ("eager", "whole", "ddp:1", "ddp:2", "ddp:4", "joint", "overlap")
LAUNCH_SECONDS = 3600


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.fusion", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=8, help="timed in each round")
    parser.add_argument("--wire", type=float, default=1.0, help="wire time over backward time")
    parser.add_argument("--output", type=Path, default=Path("results/fusion.json"))
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1 or not 0.1 <= args.wire <= 10:
        parser.error("give at least one round and one step, and --wire from 0.1 to 10")
    results: list[Result] = []
    saved = {"kind": "fusion", "version": 1, "machine": describe_machine(), "results": results}
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        for model in args.models:
            results.append(_launch(model, args))
            write_whole(args.output, json.dumps(saved, indent=1).encode())
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {error}")
    print(tables(results))


def _launch(model: str, args: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "request.json"), Path(folder, "answer.json")
        fields = {"model": model, "names": args.variants, "path": str(answer)}
        fields |= {"rounds": args.rounds, "steps": args.steps, "wire": args.wire}
        request.write_text(json.dumps(fields))
        testbed = [sys.executable, "-m", "ascwfbp", "testbed", "--hosts", "2", "--"]
        subprocess.run(
            [*testbed, sys.executable, "-m", "experiments.suites.fusion_rank", str(request)],
            cwd=Path(__file__).resolve().parents[1],
            env={**os.environ, "ASCWFBP_CACHE": folder},  # So that the search is timed.
            stdout=sys.stderr,
            check=True,
            timeout=LAUNCH_SECONDS,
        )
        result: Result = json.loads(answer.read_text())
        return result


if __name__ == "__main__":
    main()
