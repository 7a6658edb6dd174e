"""Times tuned programs against plain torch.distributed calls, on the testbed."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from ascwfbp.base.files import write_whole
from experiments.harness.environment import describe_machine
from experiments.tables import markdown

VERSION = 1
LAUNCH_SECONDS = 1800
ROOT = Path(__file__).resolve().parents[1]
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
    machine = describe_machine()
    rows: list[dict[str, Any]] = []
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        for workload in args.workloads:
            rows += launch(workload, args)
            document = {"version": VERSION, "machine": machine, "rows": rows}
            write_whole(output, json.dumps(document, indent=1).encode())
    except (OSError, subprocess.SubprocessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        print(markdown.table(list(map(summarise, rows))))
    return 0


def launch(workload: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    hosts, rate, sizes = CELLS[workload]
    rate = args.rate or rate
    print(f"{workload} on {hosts} hosts at {rate}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        command = [sys.executable, "-m", "ascwfbp", "testbed", "--hosts", hosts, "--rate", rate]
        command += ["--", sys.executable, "-m", "experiments.suites.programs", path, workload]
        command += [args.rounds, args.dropout, *(args.sizes or sizes)]
        words = list(map(str, command))
        subprocess.run(words, cwd=ROOT, stdout=sys.stderr, timeout=LAUNCH_SECONDS, check=True)
        cell = {"workload": workload, "hosts": hosts, "rate": rate, "dropout": args.dropout}
        return [cell | row for row in json.loads(path.read_text())]


def summarise(row: dict[str, Any]) -> markdown.Row:
    peers = dict(row["seconds"])
    ours = peers.pop("program")
    best = min(peers.values(), key=median)
    tie = min(ours) <= max(best) and min(best) <= max(ours)
    return {
        "Workload": row["workload"],
        "Link": row["rate"],
        "Size": f"{row['size']:,}",
        "Plain, ms": ", ".join(
            f"{name} " * (len(peers) > 1) + markdown.milliseconds(*seconds, digits=1)
            for name, seconds in peers.items()
        ),
        "Program, ms": markdown.milliseconds(*ours, digits=1),
        "Speed-up": f"{median(best) / median(ours):.2f}x" + " (tie)" * tie,
        "Schedule": row["schedule"],
    }


if __name__ == "__main__":
    sys.exit(main())
