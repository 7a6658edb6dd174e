"""Compares the joint search with its peers on two hosts of the testbed."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments.harness.driver import collect, launch, new_record
from experiments.tables.fusion import tables
from experiments.workloads.fusion import MODELS

VARIANTS = ("eager", "whole", "ddp:1", "ddp:2", "ddp:4", "joint", "overlap")


def main() -> int:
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
    parts = (("results", [_launch(model, args)]) for model in args.models)
    record = new_record("fusion", results=[])
    return collect(args.output, record, parts, lambda saved: tables(saved["results"]))


def _launch(model: str, args: argparse.Namespace) -> Any:
    request = {"model": model, "names": args.variants, "wire": args.wire}
    request |= {"rounds": args.rounds, "steps": args.steps}
    with tempfile.TemporaryDirectory() as empty:  # With no cache, so that the search is timed.
        return launch("fusion", 2, request, ASCWFBP_CACHE=empty)


if __name__ == "__main__":
    sys.exit(main())
