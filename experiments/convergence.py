"""Trains on real data in each wire format, and under PowerSGD, on two hosts of the testbed."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from experiments.harness.driver import collect, launch, new_record
from experiments.tables.convergence import tables
from experiments.workloads.real_data import IMAGES, TITLES, text

VARIANTS = ("bf16", "int8", "int4", "powersgd:4", "powersgd:32")
FAST_LINK = "25gbit"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.convergence", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TITLES), default=list(TITLES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--images", type=Path, default=IMAGES, help="Fashion-MNIST's four files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="of each run, in place of the task's own")
    parser.add_argument("--output", type=Path, default=Path("results/convergence.json"))
    args = parser.parse_args()
    if min(args.seeds, args.rounds) < 1 or (args.steps is not None and args.steps < 6):
        parser.error("give at least one seed, one round and six steps")
    if "images" in args.tasks and not (args.images / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"{args.images} lacks Fashion-MNIST: apt-get install dataset-fashion-mnist")
    request = {"folder": str(args.images.resolve()), "variants": ["exact", *args.variants]}
    request |= {"seeds": args.seeds, "rounds": args.rounds, "steps": args.steps}
    parts = (
        ("results", [launch("convergence", 2, request | {"name": name}, FAST_LINK, **OFFLINE)])
        for name in fetched(args.tasks)
    )
    record = new_record("convergence", results=[])
    return collect(args.output, record, parts, lambda saved: tables(saved["results"]))


def fetched(names: list[str]) -> Iterator[str]:
    """The testbed's hosts reach only each other, so the model is downloaded before they start."""
    for name in names:
        if name == "text":
            text().model(0)
        yield name


if __name__ == "__main__":
    sys.exit(main())
