"""Run a user's own launch command for some steps, in turn on torch's DDP and on ours."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from ascwfbp.base import checks
from ascwfbp.base.text import tell
from ascwfbp.commands.compare import verdict
from ascwfbp.commands.compare.runs import Run, Runner
from ascwfbp.commands.processes import CommandError
from ascwfbp.startup.flags import add_flags, options_of

STEPS, ROUNDS, SECONDS = 50, 2, 1800
MOST_STEPS, MOST_ROUNDS = 10_000, 100
GUARD = (
    "The job is stopped before it saves a model, or overwrites or deletes an earlier file. That "
    "cannot prevent its logs, what it sends over the network, or what C code and other programs "
    "write."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND ..."
    parser.epilog = GUARD
    add = parser.add_argument
    add("--steps", type=int, default=STEPS, help="of each run; tuning takes about 30 (%(default)s)")
    add("--rounds", type=int, default=ROUNDS, help="how often to run each side (%(default)s)")
    add("--seconds", type=float, default=SECONDS, help="the most that a run may take (%(default)s)")
    add_flags(parser)
    add("command", nargs=argparse.REMAINDER, help="as in: torchrun --nproc-per-node 2 train.py")


def run(args: argparse.Namespace) -> int:
    command = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise CommandError(
            "give your launch command, as in `ascwfbp compare -- torchrun --nproc-per-node 2 "
            "train.py`"
        )
    if not shutil.which(command[0]):
        raise CommandError(
            f"{command[0]} was not found, or is not executable. Give its launcher too."
        )
    limits = [("steps", verdict.LEAST_STEPS, MOST_STEPS), ("rounds", 1, MOST_ROUNDS)]
    for name, least, most in limits:
        if not least <= (value := getattr(args, name)) <= most:
            raise CommandError(f"--{name} is {value}. Give {least} to {most}.")
    if not checks.amount(args.seconds, "--seconds", high=7 * 86400):
        raise CommandError("--seconds is 0, so nothing could run. Give more.")
    options = options_of(args)
    tell(GUARD)
    runs: dict[bool, list[Run]] = {True: [], False: []}
    with tempfile.TemporaryDirectory(prefix="ascwfbp-") as folder:
        runner = Runner(command, Path(folder), args.steps, args.seconds)
        try:
            for number in range(2 * args.rounds):
                is_ours = number % 4 in (0, 3)  # So that a drift of the machine favours neither.
                tell(f"Run {number + 1} of {2 * args.rounds}, on {verdict.NAMES[is_ours]}")
                runs[is_ours].append(runner.run(options if is_ours else None))
                verdict.require_usable(runs[is_ours][-1], is_ours)
            lines, losses_differ = verdict.judge(runs[False], runs[True])
            print("\n".join(map(checks.escaped, lines)))
        finally:
            if written := runner.written():
                shown = ", ".join(written[:8]) + f" and {len(written) - 8} more" * (
                    len(written) > 8
                )
                print(checks.escaped(f"The job wrote to {shown}."))
    return int(losses_differ)
