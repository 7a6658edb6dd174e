"""Check what a job needs, each part in a process of its own, and give the fixes."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from ascwfbp.base import checks
from ascwfbp.base.text import visible
from ascwfbp.commands.doctor import probes
from ascwfbp.commands.doctor.gpu import command as gpu
from ascwfbp.commands.doctor.gpu.catalog import CHECKS as GPU_CHECKS
from ascwfbp.commands.doctor.probes import FAILED, PROBES, Finding
from ascwfbp.commands.processes import CommandError, end_tree
from ascwfbp.compat.launchers import outside_the_job

SECONDS = 90


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"of {', '.join(PROBES)} (default: all). With --gpu, of {', '.join(GPU_CHECKS)}",
    )
    add("--interface", help="check this one, and not the one that a job would choose")
    add("--gpu", action="store_true", help="train on two local ranks over NCCL, in every mode")
    add("-o", "--output", metavar="FILE", help=f"for the result of --gpu (default: {gpu.OUTPUT})")
    add(
        "--timeout",
        type=float,
        help=f"seconds for the checks (default: {SECONDS}, or {gpu.SECONDS} with --gpu)",
    )


def run(args: argparse.Namespace) -> int:
    if args.timeout is None:
        args.timeout = gpu.SECONDS if args.gpu else SECONDS
    if not checks.amount(args.timeout, "--timeout", high=3600):
        raise CommandError("--timeout is 0, so nothing could be checked. Give more seconds.")
    known = list(GPU_CHECKS if args.gpu else PROBES)
    if unknown := [part for part in args.parts if part.lower() not in known]:
        fix = "Add --gpu" if unknown[0] in GPU_CHECKS else f"Choose from {', '.join(known)}"
        raise CommandError(f"there is no check {unknown[0]!r}. {fix}.")
    parts = list(dict.fromkeys(part.lower() for part in args.parts or known))
    return _check_gpu(parts, args) if args.gpu else _check_installation(parts, args)


def _check_gpu(parts: list[str], args: argparse.Namespace) -> int:
    def show(state: str, name: str, fact: str) -> None:
        _show(f"{state:8}{name:13}", fact)

    if args.interface is not None:
        raise CommandError("--gpu runs its ranks on loopback. Leave --interface out.")
    output = Path(args.output or gpu.OUTPUT)
    passed = gpu.examine(parts, output, args.timeout, show)
    print(f"{'Passed' if passed else 'Not passed'}. Wrote {visible(str(output))}")
    return int(not passed)


def _check_installation(parts: list[str], args: argparse.Namespace) -> int:
    if args.output is not None:
        raise CommandError("only --gpu writes a result. Add it, or leave --output out.")
    deadline, failed = time.monotonic() + args.timeout, False
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        children = {}
        for part in parts:
            children[part] = _start(part, folder / part, args.interface or "")
            stack.callback(end_tree, children[part])
        for part, child in children.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))
            finding = _finding(part, folder / part, child.poll(), args.timeout)
            failed |= finding.state == FAILED
            _show(f"{finding.state:8}{part:11}", finding.fact)
            _show(f"{'':19}Fix: ", finding.fix)
    return int(failed)


def _start(part: str, result: Path, interface: str) -> subprocess.Popen[bytes]:
    # The interface's choice depends on the launcher's variables, and it joins nothing.
    kept = os.environ if part == "interface" else outside_the_job()
    command = [sys.executable, "-m", probes.__name__, part, str(result), interface]
    with result.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=kept)


def _finding(part: str, result: Path, status: int | None, timeout: float) -> Finding:
    if status == 0 and result.exists():
        return Finding(*json.loads(result.read_text(encoding="utf-8")))
    if status is None:
        fact = f"The check did not finish in {timeout:g} s (--timeout)."
    elif status < 0:
        fact = f"The check crashed: {signal.strsignal(-status)}."
    else:
        fact = f"The check ended with status {status}."
    said = result.with_suffix(".log").read_text(encoding="utf-8", errors="replace").splitlines()
    last = [line.strip() for line in said if any(map(str.isalpha, line))][-1:]
    return Finding(FAILED, " Its last words: ".join([fact, *last]), PROBES[part][1])


def _show(start: str, text: str) -> None:
    words = visible(" ".join(text[:1000].split()))
    lines = textwrap.wrap(words, 100 - len(start), break_long_words=False, break_on_hyphens=False)
    if lines:
        print(start + f"\n{' ' * len(start)}".join(lines), flush=True)
