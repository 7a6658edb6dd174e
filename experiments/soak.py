"""Trains for a long time with stragglers, then injects faults. docs/benchmarks.md has the figures.

Four real ranks on loopback. Each checks its weights against one-process training.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import pandas as pd

from experiments.suites.soak import FAULTS, RANKS, Episode, Report, serve

STEADY_SECONDS_PER_STEP = 0.5
FAULT_SECONDS = 60


class Ranks:
    """The ranks live from one episode to the next, so that a leak adds up. Killed ones return."""

    def __init__(self) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["experiments.suites.soak"])
        self._members = [self._start(rank) for rank in range(RANKS)]

    def run(self, episode: Episode, seconds: float) -> dict[int, Report]:
        deadline = time.monotonic() + seconds
        for _, pipe in self._members:
            pipe.send(episode)
        reports = {}
        for rank in sorted(range(RANKS), key=lambda rank: rank == episode.victim):
            process, pipe = self._members[rank]
            if rank == episode.victim and episode.fault == "killed":
                process.join(10)
                self._members[rank] = self._start(rank)
                continue
            if rank == episode.victim and episode.fault == "frozen":
                os.kill(process.pid, signal.SIGCONT)
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                raise TimeoutError(f"rank {rank} hangs in {episode}")
            reports[rank] = pipe.recv()
            if reports[rank].problem:
                raise RuntimeError(f"rank {rank} in {episode}: {reports[rank].problem}")
        return reports

    def close(self) -> None:
        for process, _ in self._members:
            process.kill()
            process.join(10)

    def _start(self, rank: int) -> tuple[Any, Connection]:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=serve, args=(rank, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def soak(steps: int, faults: int, seed: int) -> None:
    rng, ranks, rows, usage = random.Random(seed), Ranks(), [], []
    try:
        with tempfile.TemporaryDirectory() as folder:
            steady = Episode(f"{folder}/steady", seed, steps)
            reports = ranks.run(steady, 60 + steps * STEADY_SECONDS_PER_STEP)
            print(
                f"{steps} steps. Largest weight error: {max(r.error for r in reports.values()):.1e}"
            )
            print(pd.DataFrame(reports[0].usage).to_string(index=False), end="\n\n", flush=True)
            for number in range(1, faults + 1):
                fault = FAULTS[number % len(FAULTS)]
                # The last rank is never killed, so its usage covers every fault.
                victim = rng.randrange(RANKS - (fault == "killed"))
                episode = Episode(f"{folder}/{number}", number, rng.randint(1, 10), fault, victim)
                print(f"fault {number}/{faults}: rank {victim} {fault}", file=sys.stderr)
                reports = ranks.run(episode, FAULT_SECONDS)
                for rank, report in reports.items():
                    if rank != victim:
                        rows.append((fault, number, report.seconds, report.named, report.error))
                if number in (1, faults) or number % max(faults // 5, 1) == 0:
                    usage.append({"faults": number, **reports[RANKS - 1].usage[-1]})
    finally:
        ranks.close()
    if rows:
        table = pd.DataFrame(rows, columns=["fault", "number", "seconds", "named", "error"])
        summary = table.groupby("fault").agg(
            injected=("number", "nunique"),
            survivors=("named", "size"),
            named_the_rank=("named", "sum"),
            median_seconds=("seconds", "median"),
            most_seconds=("seconds", "max"),
            weight_error=("error", "max"),
        )
        print(summary.to_string(), end="\n\n")
        print(pd.DataFrame(usage).drop(columns="step").to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    soak(args.steps, args.faults, args.seed)


if __name__ == "__main__":
    main()
