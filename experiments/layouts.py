"""Compares chosen layouts with DDP, FSDP2 and tensor parallelism, and times the planner."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from experiments.harness.driver import Result, collect, launch, new_record
from experiments.suites import layout_planning
from experiments.tables.layouts import tables

PARTS = ("speed", "memory", "planning", "matmul")
# Otherwise glibc returns freed tensors, and a variant's page faults depend on which ran before it.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
RETURN_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "16384"}  # Then the process's size follows its tensors.


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.layouts", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--hosts", nargs="+", type=int, choices=(2, 4, 8), default=(2, 4))
    add("--rates", nargs="+", default=("1gbit", "loopback"))
    add("--rounds", type=int, default=15)
    add("--steps", type=int, default=2, help="timed in each round")
    add("--output", type=Path, default=Path("results/layouts.json"))
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("give at least one round and one step")
    record = new_record("layouts", cells=[], planning=[], matmul=[])
    return collect(args.output, record, _measure(args), tables)


def _measure(args: argparse.Namespace) -> Iterator[tuple[str, list[Result]]]:
    request = {"rounds": args.rounds, "steps": args.steps, "memory": False}
    for hosts in args.hosts:
        for rate in args.rates if "speed" in args.parts else ():
            yield "cells", [launch("layouts", hosts, request, rate, **KEEP_MEMORY) | {"rate": rate}]
        if "memory" in args.parts:
            once, rate = request | {"rounds": 1, "memory": True}, args.rates[0]
            yield "cells", [launch("layouts", hosts, once, rate, **RETURN_MEMORY) | {"rate": rate}]
    if "planning" in args.parts:
        yield "planning", layout_planning.time_commands(args.rounds)
    if "matmul" in args.parts:
        yield "matmul", layout_planning.matmul_bytes()


if __name__ == "__main__":
    sys.exit(main())
