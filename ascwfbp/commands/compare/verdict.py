"""What the runs of both sides show."""

from __future__ import annotations

import itertools

import numpy as np
from tabulate import tabulate

from ascwfbp.commands.compare.runs import Run
from ascwfbp.commands.processes import CommandError

NAMES = {False: "torch's DDP", True: "ascwfbp"}
LEAST_TIMED, SETTLING_STEPS = 5, 3
LEAST_STEPS = 2 * LEAST_TIMED + 1
TOLERANCE = 0.01  # Of the largest loss.
NOISE_FACTOR = 3


def require_usable(run: Run, is_ours: bool) -> None:
    if len(run.tuning) < LEAST_STEPS:
        what, fix = "ended", "Give it more data or epochs"
        if run.held_for:
            what = f"was about to {run.held_for}"
            fix = "Have it save later or not at all, and give it a new folder for its output"
        raise CommandError(
            f"After {len(run.tuning)} step(s) the job {what}, and {LEAST_STEPS} are needed. {fix}."
        )
    if run.has_optimizer or (run.wrappers and not is_ours):
        raise CommandError("The script uses ascwfbp already. Compare its version for torch's DDP.")
    if run.ranks == 1:
        raise CommandError(
            "The job has one rank, so it sends nothing. Start several, as in `ascwfbp compare -- "
            "torchrun --nproc-per-node 2 train.py`."
        )
    if is_ours and not run.wrappers:
        raise CommandError(
            "The job built no DistributedDataParallel, which is all that we replace."
        )
    if is_ours and all(run.wrappers):
        raise CommandError(
            "The job needs torch's DDP, as for a communication hook. Take that out, and try --wire."
        )


def judge(stock: list[Run], ours: list[Run]) -> tuple[list[str], bool]:
    """The lines to print, and whether the losses differ."""
    runs = [*stock, *ours]
    count = min(len(run.seconds) for run in runs)
    tuned = max(len(list(itertools.takewhile(bool, run.tuning))) for run in ours)
    is_settled = count - tuned - SETTLING_STEPS >= LEAST_TIMED
    first = tuned + SETTLING_STEPS if is_settled else count // 2
    quartiles = [
        1e3 * np.percentile([run.seconds[first:count] for run in side], [25, 50, 75])
        for side in (stock, ours)
    ]
    rows = [
        (name, f"{median:.1f}", f"{low:.1f}-{high:.1f}")
        for name, (low, median, high) in zip(NAMES.values(), quartiles, strict=True)
    ]
    headers = ["", "Median step, ms", "Middle half"]
    lines = [
        f"Measured on rank {runs[0].rank} of {runs[0].ranks}: steps {first + 2} to {count + 1} of "
        f"{len(ours)} run(s) on each side.",
        *tabulate(rows, headers, disable_numparse=True).splitlines(),
    ]
    (low, theirs, high), (our_low, mine, our_high) = quartiles
    tie = "a tie, since the ranges overlap"
    word = "faster" if our_high < low else "slower" if our_low > high else tie
    lines.append(f"ascwfbp runs at {theirs / mine:.2f}x the speed of torch's DDP: {word}.")
    if reason := next((run.held_for for run in runs if run.held_for), None):
        lines.append(f"The job was stopped early, as it was about to {reason}.")
    if not is_settled:
        lines.append("ascwfbp was still tuning, so it may yet be faster. Let the job run 50 steps.")
    text, differ = _judge_losses(stock, ours)
    return [*lines, text], differ


def _judge_losses(stock: list[Run], ours: list[Run]) -> tuple[str, bool]:
    if not (count := min(len(run.losses) for run in (*stock, *ours))):
        return "The losses were not compared, since no backward started from one number.", False
    first = stock[0].losses[:count]
    gap = max(_gap(first, run.losses[:count]) for run in ours)
    noise = max(_gap(first, run.losses[:count]) for run in stock)
    found = f"in {count} steps they were at most {gap:.1e} apart, relative to the largest"
    if gap <= TOLERANCE:
        return f"The losses agree: {found}.", False
    if gap <= NOISE_FACTOR * noise:
        return f"The losses cannot be compared: {found}, and DDP's own runs {noise:.1e}.", False
    hint = " Use --rounds 2 to see whether the job repeats itself." * (len(stock) == 1)
    return f"The losses differ: {found}.{hint}", True


def _gap(first: list[float], second: list[float]) -> float:
    """Infinite if only one of them has overflowed in some step."""
    ones, others = np.array(first), np.array(second)
    finite = np.isfinite(ones)
    if (finite != np.isfinite(others)).any():
        return np.inf
    largest = np.abs(ones[finite]).max(initial=0)
    return float(np.abs(ones[finite] - others[finite]).max(initial=0) / (largest or 1))
