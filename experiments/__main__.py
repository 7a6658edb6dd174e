"""Compare ascwfbp with its peers: on the testbed, on a cluster, or in the simulator.

docs/experiments.md gives the method.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ascwfbp.commands.processes import CommandError
from experiments.harness import launches
from experiments.harness.driver import progress
from experiments.harness.environment import ROOT
from experiments.harness.trials import PEERS, Settings
from experiments.suites.optimizer.catalog import EXPERIMENTS
from experiments.suites.optimizer.ranks import Ranks
from experiments.suites.optimizer.results import Results
from experiments.suites.optimizer.runner import Runner, Target
from experiments.suites.optimizer.selection import select_cells
from experiments.suites.optimizer.simulator import Simulator
from experiments.tables import report
from experiments.workloads.catalog import MODELS

GPU_BATCH = 32
_LIMITS = {
    "rounds": 1000,
    "steps": 200,
    "seconds": 60,
    "ddp_bucket_mib": 2**20,
    "scale": 10,
    "batch": 2**16,
    "ssh_port": 65535,
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    add = parser.add_argument
    names = [*EXPERIMENTS, "report"]
    listed = f"{', '.join(EXPERIMENTS)}; or report, to redraw a folder's tables and plots"
    add("names", nargs="+", choices=names, metavar="NAME", help=listed)
    add("--output", type=Path, help="folder to fill or resume (default: a new one in results/)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hostfile", type=Path, help="run on these hosts: lines of HOST slots=N")
    where.add_argument("--simulate", action="store_true", help="use the cost model, and no ranks")
    add("--models", nargs="+", choices=MODELS, metavar="MODEL", help=" ".join(MODELS))
    add("--peers", nargs="+", choices=PEERS, metavar="PEER", help=" ".join(PEERS))
    add(
        "--rates",
        nargs="+",
        metavar="RATE",
        help="as in 500mbit; loopback; half, balanced or twice",
    )
    add("--ranks", nargs="+", type=int, help="numbers of ranks, on the testbed or simulated")
    add("--rounds", type=int, default=5, help="trials of each peer in each cell (default: 5)")
    add("--seconds", type=float, default=Settings.seconds, help="length of a trial (default: 1.2)")
    add("--steps", type=int, help="timed steps in a trial, in place of --seconds")
    add("--ddp-bucket-mib", type=float, help="the best DDP's bucket size, in place of the sweep")
    add("--scale", type=float, help="of replayed gradients (default: 0.1 on the testbed, else 1)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda trains the real models")
    add("--batch", type=int, help=f"train the paper's models at this batch (cuda: {GPU_BATCH})")
    add("--interface", help="the cluster's network interface (default: the one to its hosts)")
    add("--ssh-port", type=int, help="of the cluster's hosts")
    add("--ssh-key", help="the private key for the cluster's hosts")
    args = parser.parse_args(argv)
    for name, most in _LIMITS.items():
        value = getattr(args, name)
        if value is not None and not (math.isfinite(value) and 0 < value <= most):
            parser.error(f"--{name.replace('_', '-')} must be positive, and at most {most}")
    if "report" in args.names and (len(args.names) > 1 or args.output is None):
        parser.error("report goes alone, with the --output folder of a run")
    if not args.hostfile and (args.interface or args.ssh_port or args.ssh_key):
        parser.error("--interface, --ssh-port and --ssh-key need --hostfile")
    if args.device == "cuda" and not args.hostfile:
        parser.error("--device cuda needs --hostfile. For this machine, list localhost in it")
    args.names = list(dict.fromkeys(args.names))
    args.simulate |= args.names == ["scaling"] and not args.hostfile
    if args.simulate and args.batch:
        parser.error("the simulator trains nothing, so leave --batch out")
    return args


def _measure(args: argparse.Namespace) -> tuple[Results, list[str]]:
    hosts = None
    if args.hostfile:
        slots = launches.read_hostfile(args.hostfile)
        hosts = launches.Hosts(slots, args.interface, args.ssh_port, args.ssh_key)
    kind = "cluster" if hosts else "simulator" if args.simulate else "testbed"
    settings = Settings(
        target=kind,
        hosts=hosts.spec if hosts else None,
        device=args.device,
        batch=args.batch or (GPU_BATCH if args.device == "cuda" else None),
        scale=args.scale or (Settings.scale if kind == "testbed" else 1.0),
        seconds=args.seconds,
        steps=args.steps,
        ddp_bucket_mib=args.ddp_bucket_mib,
    )
    cells = select_cells(args, hosts)
    folder = args.output or ROOT / "results" / time.strftime(f"{args.names[0]}-%Y%m%d-%H%M%S")
    with contextlib.closing(Results.resume(folder, settings, vars(args))) as results:
        progress(f"results go to {folder}; to resume, add --output with that folder")
        launch = hosts.launch if hosts else launches.on_testbed
        target: Target = Simulator(settings) if args.simulate else Ranks(launch, results)
        with contextlib.closing(target):
            return results, Runner(target, results, args.rounds).run(cells)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    # A scheduler's SIGTERM must take the ranks down too.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    failures: list[str] = []
    try:
        if args.names == ["report"]:
            results, names = Results.load(args.output), list(EXPERIMENTS)
        else:
            (results, failures), names = _measure(args), args.names
        print(report.publish(results, names))
        failures += report.disagreements(results, names)
    except (ValueError, CommandError, OSError) as error:
        print(f"experiments: {error}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        progress("interrupted; every finished round is saved")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    for failure in failures:
        print(f"experiments: {failure}.", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
