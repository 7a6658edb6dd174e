"""Build Horovod's last release against the installed torch."""

from __future__ import annotations

import argparse
import contextlib
import errno
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import textwrap
import time
from pathlib import Path

from ascwfbp.commands.install_horovod.build_failures import DISK_FIX, explain
from ascwfbp.commands.install_horovod.edits import Edit
from ascwfbp.commands.install_horovod.recipe import (
    VERSION,
    Recipe,
    choose_recipe,
    gpu_operations,
    way_round,
)
from ascwfbp.commands.processes import CommandError, end_tree

SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
BUILD_PACKAGES = ("cloudpickle", "psutil", "pyyaml", "cffi", "packaging", "wheel", "setuptools")
DEADLINE_SECONDS = 3600

# `import horovod.torch` succeeds without the extension, so the check reduces a tensor.
CHECK = """
import sys, torch, horovod.torch as hvd
if not hasattr(hvd, "init"):
    sys.exit("horovod.torch imports, but its compiled extension is missing.")
parts = ("Gloo", "MPI", "CUDA", "NCCL")
built = [name for name in parts if getattr(hvd, name.lower() + "_built")()]
if missing := [name for name in sys.argv[1:] if name not in built]:
    sys.exit(f"It was built without {' and '.join(missing)}.")
hvd.init()
if hvd.allreduce(torch.full((3,), 2.0)).tolist() != [2.0] * 3:
    sys.exit("Its all-reduce gave a wrong result.")
print("\\nbuilt with", *built)
"""


class BrokenError(Exception):
    """Says why the installed Horovod will not do."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--without-mpi", action="store_true", help="build with Gloo alone")
    parser.add_argument("--without-cuda", action="store_true", help="build for CPU tensors alone")
    parser.add_argument("--force", action="store_true", help="build again, ignoring the cache")


def run(args: argparse.Namespace) -> int:
    recipe = choose_recipe(mpi=not args.without_mpi, cuda=not args.without_cuda)
    try:
        parts = install(recipe, args.force)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CommandError(f"{error}\n{DISK_FIX}") from error
    print(f"Horovod is installed and works. It has {', '.join(parts)}.")
    if recipe.torch_cuda and "CUDA" not in parts:
        print(f"It takes no CUDA tensors, because {recipe.why_no_toolkit}.")
        print(way_round(recipe.torch_cuda))
    return 0


def install(recipe: Recipe, force: bool = False) -> list[str]:
    """Install a working Horovod, from the cache when possible. Returns what it was built with."""
    # An installed Horovod does not tell which GPU operations it has, but the cache does.
    if not force and not gpu_operations():
        with contextlib.suppress(BrokenError):
            return _check(recipe)
    cache = recipe.folder()
    if force or not any(cache.glob("*.whl")):
        if missing := missing_tools(recipe.mpi):
            raise CommandError("Horovod cannot be built here. Missing:\n  " + "\n  ".join(missing))
        cache.mkdir(parents=True, exist_ok=True)
        _build(cache, recipe)
    wheel = next(cache.glob("*.whl"))
    log = cache / "install.log"
    _pip("Installing the wheel", ["install", "--force-reinstall", "--no-deps", str(wheel)], log)
    _pip("Installing its dependencies", ["install", *BUILD_PACKAGES], log)
    try:
        return _check(recipe)
    except BrokenError as reason:
        raise CommandError(
            f"Horovod was installed from {wheel} but does not work:\n{reason}\n"
            "Run `ascwfbp install-horovod --force` to build it again."
        ) from reason


def missing_tools(mpi: bool) -> list[str]:
    """What the build needs and this machine lacks, each with its Debian package."""
    programs = [
        ("a C++ compiler", os.environ.get("CXX", "c++").split()[0], "g++"),
        ("make", "make", "make"),
        ("CMake", os.environ.get("HOROVOD_CMAKE", "cmake"), "cmake"),
    ]
    if mpi:
        programs.append(("MPI (or pass --without-mpi)", "mpicxx", "libopenmpi-dev openmpi-bin"))
    missing = [
        f"{what}: apt-get install {package}"
        for what, program, package in programs
        if shutil.which(program) is None
    ]
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers: apt-get install python3-dev")
    return missing


def _check(recipe: Recipe) -> list[str]:
    needs = {"Gloo": True, "MPI": recipe.mpi, "CUDA": recipe.toolkit is not None}
    command = [sys.executable, "-c", CHECK, *(name for name in needs if needs[name])]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    except subprocess.TimeoutExpired as error:
        raise BrokenError("An all-reduce on one rank did not finish in 180 s.") from error
    if done.returncode != 0:
        raise BrokenError(done.stderr.strip()[-2000:] or f"It ended with {done.returncode}.")
    return str(re.findall(r"^built with (.*)", done.stdout, re.MULTILINE)[-1]).split()


def _build(cache: Path, recipe: Recipe) -> None:
    log = cache / "build.log"
    _pip("Installing build tools", ["install", *BUILD_PACKAGES], log)
    # Not inside the cache: Horovod's CMake files read the source path as a regular expression,
    # and misplace the extension when it holds the "+" of a torch version.
    with tempfile.TemporaryDirectory() as scratch:
        plain = ["--no-deps", "--no-build-isolation"]
        fetch = ["download", *plain, "--no-binary", "horovod", "-d", scratch, f"horovod=={VERSION}"]
        _pip("Downloading the source", fetch, log)
        source = _unpack(next(Path(scratch).glob("*.tar.gz")))
        _patch(source, recipe.edits())
        build = ["wheel", "-v", *plain, "-w", scratch, str(source)]
        kind = f"without CUDA, because {recipe.why_no_toolkit}"
        if recipe.toolkit:
            kind = f"with the CUDA toolkit in {recipe.toolkit.home}"
        print(f"Horovod will be built {kind}. It takes a few minutes.", file=sys.stderr)
        _pip("Compiling", build, log, recipe.environment())
        wheel = next(Path(scratch).glob("*.whl"))
        partial = cache / f"{os.getpid()}.partial"
        shutil.copyfile(wheel, partial)
        os.replace(partial, cache / wheel.name)


def _unpack(archive: Path) -> Path:
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != SOURCE_SHA256:
        raise CommandError(
            f"{archive.name} has SHA-256 {digest}, but PyPI's has {SOURCE_SHA256}. "
            "Check which index pip is using."
        )
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(archive.parent)
    return archive.parent / f"horovod-{VERSION}"


def _patch(source: Path, edits: list[Edit]) -> None:
    for name, old, new in edits:
        text = (source / name).read_text(encoding="utf-8")
        if old not in text:
            raise CommandError(f"Horovod's {name} lacks the text to be edited: {old!r}")
        (source / name).write_text(text.replace(old, new), encoding="utf-8")


def _pip(title: str, arguments: list[str], log: Path, env: dict[str, str] | None = None) -> None:
    """Run pip into `log`, and repeat CMake's percentage as progress."""
    print(f"{title} ...", file=sys.stderr, flush=True)
    began, shown = time.monotonic(), -1
    with log.open("w") as output:
        command = [sys.executable, "-m", "pip", *arguments]
        pip = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
    try:
        while pip.poll() is None:
            time.sleep(0.5)
            seconds = time.monotonic() - began
            if seconds > DEADLINE_SECONDS:
                raise CommandError(f"{title} took over {DEADLINE_SECONDS} s. See {log}.")
            marks = re.findall(r"\[ *(\d+)%\]", log.read_text(errors="replace"))
            if marks and int(marks[-1]) // 10 > shown:
                shown = int(marks[-1]) // 10
                print(f"  {marks[-1]}% after {seconds:.0f} s", file=sys.stderr, flush=True)
    finally:
        end_tree(pip)
    if pip.returncode != 0:
        cause, fix = explain(log.read_text(errors="replace"))
        if shutil.disk_usage(log.parent).free < 2**20:  # The log had no room to say so.
            cause, fix = f"There is no space left in {log.parent}.", DISK_FIX
        raise CommandError(f"{title} failed:\n{textwrap.indent(cause, '  ')}\n{fix}\nLog: {log}")
