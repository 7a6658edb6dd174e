"""Times tuned programs against plain torch.distributed calls, on the testbed."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from experiments.harness.driver import Result, collect, launch, new_record, progress
from experiments.tables.programs import tables

# Each workload's hosts, rate, and sizes in tokens or in parameters.
CELLS = {
    "layer": (2, "500mbit", [4, 64, 512, 2048]),
    "training": (2, "500mbit", [4, 64, 1024]),
    "adam": (2, "10gbit", [1 << 10, 1 << 16, 1 << 20, 1 << 24]),
    "lamb": (2, "10gbit", [1 << 10, 1 << 16, 1 << 20, 1 << 24]),
    "pipeline": (4, "1gbit", [4, 128, 4096]),
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m experiments.programs", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--rate", help="such as 1gbit, in place of each workload's own")
    parser.add_argument("--sizes", nargs="+", type=int, help="tokens, or parameters")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dropout", type=float, default=0.1, help="0 also compares the results")
    parser.add_argument("--output", type=Path, help="a JSON file; by default a new one in results/")
    args = parser.parse_args()
    if min(args.rounds, *args.sizes or [1]) < 1 or not 0 <= args.dropout < 1:
        parser.error("--rounds and --sizes must be above 0, and --dropout from 0 to below 1")
    output = args.output or Path("results", f"programs-{time.strftime('%Y%m%d-%H%M%S')}.json")
    parts = (("rows", _launch(workload, args)) for workload in args.workloads)
    return collect(output, new_record("programs", rows=[]), parts, tables)


def _launch(workload: str, args: argparse.Namespace) -> list[Result]:
    hosts, rate, sizes = CELLS[workload]
    rate = args.rate or rate
    progress(f"{workload} on {hosts} hosts at {rate}")
    cell = {"workload": workload, "dropout": args.dropout}
    request = cell | {"rounds": args.rounds, "sizes": args.sizes or sizes}
    cell |= {"hosts": hosts, "rate": rate}
    return [cell | row for row in launch("programs", hosts, request, rate)]


if __name__ == "__main__":
    sys.exit(main())
