"""The speed of this checkout over that of an earlier commit, on the `replays` experiment's jobs.

Separate runs differ by more than a change usually does, so both sides' ranks stay up on testbeds
of their own and take short turns. Both tune afresh in each round, as luck has a part in a plan.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

from ascwfbp.commands.processes import CommandError
from experiments.harness.cluster import Cluster, Launch
from experiments.harness.driver import progress
from experiments.harness.environment import ROOT
from experiments.harness.launches import on_testbed
from experiments.harness.rounds import interleave, rotated
from experiments.harness.trials import Cell, Settings, TrialError
from experiments.suites.optimizer.catalog import EXPERIMENTS
from experiments.tables.markdown import spread, table
from experiments.workloads.catalog import MODELS

TURN_STEPS, BITS_PER_SECOND, INSTALL_SECONDS = 3, 10**9, 300


def install(commit: str, folder: Path) -> Path:
    """Returns a folder from which that commit's package and experiments can be imported."""
    source, code = folder / "source", folder / "code"
    git = ["git", "-C", str(ROOT), "archive", f"--output={folder}/source.tar", "--end-of-options"]
    if subprocess.run([*git, commit], timeout=INSTALL_SECONDS, check=False).returncode:
        raise CommandError(f"git cannot export {commit!r}. Name a commit that `git log` shows")
    shutil.unpack_archive(folder / "source.tar", source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={code}"]
    subprocess.run([*pip, str(source)], timeout=INSTALL_SECONDS, check=True)
    shutil.copytree(source / "experiments", code / "experiments")
    return code


def from_folder(launch: Launch, code: Path) -> Launch:
    """Each side runs its own worker, which older commits keep at the top of experiments/."""
    flat = (code / "experiments" / "worker.py").exists()
    return replace(launch, code=code, worker="experiments.worker" if flat else launch.worker)


def one_round(sides: Sequence[Cluster], model: str, first: int, turns: int) -> list[float]:
    """Each side's median turn, in seconds a step."""
    trial = {"model": model, "peer": "ours", "steps": TURN_STEPS}  # All that every commit knows.

    def turn(side: int) -> float:
        answers = sides[side].ask("trial", model, trial=trial)
        return float(max(answer["step_seconds"] for answer in answers))

    for side in (first, 1 - first):
        sides[side].ask("trial", f"tuning {model}", trial=trial)
    seconds = interleave((1 - first, first), turn, turns, rotated)
    for cluster in sides:
        cluster.ask("keep", f"the end of {model}", trials=[])
    return [median(seconds[side]) for side in (0, 1)]


def measure(earlier: Path, models: list[str], rounds: int, turns: int) -> dict[str, list[float]]:
    """For each model's title, the speed in each round."""
    speeds: dict[str, list[float]] = {MODELS[model].title: [] for model in models}
    for hosts, alike in itertools.groupby(models, lambda model: MODELS[model].hosts):
        launch = on_testbed(Cell("", "1gbit", hosts, hosts, BITS_PER_SECOND), "gloo")
        with contextlib.ExitStack() as stack:
            sides = []
            for code in (earlier, ROOT):
                sides.append(Cluster(from_folder(launch, code), Settings()))
                stack.callback(sides[-1].close)
            for number, model in itertools.product(range(rounds), alike):
                then, now = one_round(sides, model, number % 2, turns)
                speeds[MODELS[model].title].append(then / now)
                progress(f"{model}: {then * 1e3:.1f} ms then, {now * 1e3:.1f} ms now")
    return speeds


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m experiments.against", description=__doc__)
    parser.add_argument("commit", help="the one to compare with")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=EXPERIMENTS["replays"].models
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=7, metavar="N")
    parser.add_argument("--turns", type=int, choices=range(1, 100), default=5, metavar="N")
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory(prefix="experiments-") as folder:
            earlier = install(args.commit, Path(folder))
            speeds = measure(earlier, list(dict.fromkeys(args.models)), args.rounds, args.turns)
    except (CommandError, TrialError, subprocess.SubprocessError) as error:
        print(f"experiments: {error}.", file=sys.stderr)
        return 2
    speeds["Geometric mean"] = list(map(geometric_mean, zip(*speeds.values(), strict=True)))
    rows = [{"Model": title, "Speed": spread(some, 3, "x")} for title, some in speeds.items()]
    print(table(rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
