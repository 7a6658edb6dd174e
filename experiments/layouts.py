"""Compares chosen layouts with DDP, the expert layout and one process, and times the planner."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from ascwfbp.commands.units import parse_bandwidth
from experiments.harness.driver import Result, collect, launch, new_record
from experiments.suites import layout_planning
from experiments.tables.layouts import tables
from experiments.workloads.layouts import MODELS

PARTS = ("speed", "ranking", "sharding", "planning", "matmul")
# Otherwise glibc returns freed tensors, and a variant's page faults depend on which ran before it.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384"}  # Then the process's size follows its tensors.


def main() -> int:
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
    record = new_record("layouts", cells=[], sharding=[], planning=[], matmul=[])
    return collect(args.output, record, _measure(args), tables)


def _measure(args: argparse.Namespace) -> Iterator[tuple[str, list[Result]]]:
    rate = round(8 * parse_bandwidth(args.rate, "--rate"))
    for hosts in args.hosts if {"speed", "ranking"} & {*args.parts} else ():
        ranking = "ranking" in args.parts and hosts > 2  # Two devices have too few plans by rule.
        request = {"rate": rate, "ranking": ranking, "rounds": args.rounds, "steps": args.steps}
        for model in args.models:
            yield "cells", [launch("layouts", hosts, request | {"model": model}, **KEEP_MEMORY)]
    for hosts in args.hosts if "sharding" in args.parts else ():
        for rounds, variables in ((args.rounds, KEEP_MEMORY), (1, RETURN_MEMORY)):
            options = {"rounds": rounds, "steps": args.steps, "memory": variables is RETURN_MEMORY}
            yield "sharding", [launch("sharding", hosts, options, args.rate, **variables)]
    if "planning" in args.parts:
        yield "planning", layout_planning.time_commands(args.rounds)
    if "matmul" in args.parts:
        yield "matmul", layout_planning.matmul_bytes()


if __name__ == "__main__":
    sys.exit(main())
