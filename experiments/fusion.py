"""Compares `ascwfbp.compile` with DDP, compiled and not, on two hosts of the testbed."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from ascwfbp.profiler.operators.estimators import NAMES
from experiments.harness.driver import collect, launch, new_record
from experiments.harness.links import WIRE_SHARES
from experiments.tables.fusion import tables
from experiments.workloads.catalog import TRANSFORMERS

# "torch.compile" brings both DDPs along. "overlap" is last, since Dynamo remembers its breaks.
VARIANTS = ("torch.compile", "wrapper", "eager", "overlap")
ESTIMATORS = tuple(f"regions:{name}" for name in NAMES)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.fusion", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(TRANSFORMERS), default=list(TRANSFORMERS))
    add("--estimators", action="store_true", help="compare the regions that each one picks")
    add("--link", choices=list(WIRE_SHARES), default="twice")
    add("--rounds", type=int, default=5)
    add("--steps", type=int, default=4, help="timed in each round")
    add("--output", type=Path, default=Path("results/fusion.json"))
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("give at least one round and one step")
    parts = (("results", [_launch(model, args)]) for model in args.models)
    record = new_record("fusion", results=[])
    return collect(args.output, record, parts, lambda saved: tables(saved["results"]))


def _launch(model: str, args: argparse.Namespace) -> Any:
    request = {"model": model, "names": ESTIMATORS if args.estimators else VARIANTS}
    request |= {"link": args.link, "rounds": args.rounds, "steps": args.steps}
    with tempfile.TemporaryDirectory() as empty:
        return launch("fusion", 2, request | {"folder": empty}, ASCWFBP_CACHE=empty)


if __name__ == "__main__":
    sys.exit(main())
