"""Time ascwfbp against Horovod and DDP on the testbed. docs/benchmarks.md gives the method."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from experiments import report, results
from experiments.cluster import ROOT, Cluster, RankEnded, TrialError
from experiments.trials import PEERS, Record, Trial
from experiments.workloads import WORKLOADS

# Gradients are 8 to 44 MB in all, and every workload has the same link.
SWEEP_MIB = (1.0, 2.0, 4.0)
SWEEP_STEPS = 2


def tune_ddp(model: str, measure: Callable[[Trial], float]) -> Trial:
    """DDP's fastest settings: the bucket size first, then the way of copying at that size."""
    seconds: dict[Trial, float] = {}

    def best_with(*trials: Trial) -> Trial:
        # Twice each, apart in time: other load on the machine must not pick a poor size for DDP.
        for trial in (*trials, *trials):
            seconds[trial] = min(seconds.get(trial, math.inf), measure(trial))
        return min(seconds, key=seconds.__getitem__)

    best = best_with(*(Trial(model, "best-ddp", SWEEP_STEPS, mib, True) for mib in SWEEP_MIB))
    # A winner at the edge may not be the best there is, so look further while that gains.
    for edge, factor in ((SWEEP_MIB[0], 0.5), (SWEEP_MIB[-1], 2.0)):
        while best.bucket_mib == edge and 0.25 < edge < 16:
            edge *= factor
            best = best_with(replace(best, bucket_mib=edge))
    return best_with(replace(best, batched_copy=False))


def interleave(
    models: Sequence[str], peers: Sequence[str], rounds: int
) -> Iterator[tuple[int, str, str]]:
    """Each round runs all peers of a model back to back, starting with a different one."""
    for index in range(rounds):
        first = index % len(peers)
        for model in models:
            for peer in [*peers[first:], *peers[:first]]:
                yield index + 1, model, peer


def _run_models(models: list[str], args: argparse.Namespace, records: list[Record]) -> None:
    """Benchmark models that have the same number of hosts, and save each record as it comes."""
    with contextlib.ExitStack() as stack:
        clusters = {}

        def start(launcher: str) -> None:
            hosts = WORKLOADS[models[0]].hosts
            _progress(f"starting {hosts} hosts under horovodrun --{launcher}")
            clusters[launcher] = stack.enter_context(contextlib.closing(Cluster(hosts, launcher)))

        for launcher in sorted({PEERS[peer].launcher for peer in args.peers}):
            start(launcher)

        def measure(trial: Trial, number: int = 0) -> float:
            launcher = PEERS[trial.peer].launcher
            try:
                outcome = clusters[launcher].run(trial)
            except RankEnded as error:
                # Horovod's rendezvous server sometimes hands out the last hvd.init()'s addresses.
                _progress(f"{error}, so it runs once more on new ranks")
                clusters[launcher].close()
                start(launcher)
                outcome = clusters[launcher].run(trial)
            records.append(Record(number, trial, outcome))
            results.write_records(args.output, records)
            stage = f"round {number}/{args.rounds}" if number else "sweep"
            bucket = f" at {trial.bucket_mib:g} MiB" if trial.bucket_mib else ""
            milliseconds = outcome.step_seconds * 1e3
            _progress(f"{stage}: {trial.model}, {trial.peer}{bucket}: {milliseconds:.0f} ms")
            return outcome.step_seconds

        trials = {(m, peer): Trial(m, peer, args.steps) for m in models for peer in args.peers}
        for model in models if "best-ddp" in args.peers else []:
            chosen = Trial(model, "best-ddp", args.steps, args.ddp_bucket_mib, batched_copy=True)
            if chosen.bucket_mib is None:
                chosen = replace(tune_ddp(model, measure), steps=args.steps)
            trials[model, "best-ddp"] = chosen
        for number, model, peer in interleave(models, args.peers, args.rounds):
            measure(trials[model, peer], number)


def _progress(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr, flush=True)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.bench", description=__doc__)
    usual = [name for name, peer in PEERS.items() if not peer.optional]
    folder = ROOT / "results" / time.strftime("bench-%Y%m%d-%H%M%S")
    add = parser.add_argument
    add("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--peers", nargs="+", choices=PEERS, default=usual, help=f"default: {' '.join(usual)}")
    add("--rounds", type=int, default=5, help="trials of each peer on each model (default: 5)")
    add("--steps", type=int, default=4, help="timed steps in a trial (default: 4)")
    add("--ddp-bucket-mib", type=float, help="the best DDP's bucket size, in place of the sweep")
    add("--output", type=Path, default=folder, help="folder (default: a new one under results/)")
    args = parser.parse_args(argv)
    for name in ("rounds", "steps", "ddp_bucket_mib"):
        if getattr(args, name) is not None and not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    args.models, args.peers = list(dict.fromkeys(args.models)), list(dict.fromkeys(args.peers))
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    by_hosts: dict[int, list[str]] = {}
    for model in args.models:
        by_hosts.setdefault(WORKLOADS[model].hosts, []).append(model)
    records: list[Record] = []
    try:
        results.write_environment(args.output, vars(args))
        for models in by_hosts.values():
            _run_models(models, args, records)
    except (TrialError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    _progress(f"raw results are in {args.output}")
    print(report.render(records))
    return 0


if __name__ == "__main__":
    sys.exit(main())
