"""Build Horovod's last release against the installed torch."""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

from ascwfbp.tools.horovod_edits import EDITS
from ascwfbp.tools.processes import CommandError, end_tree

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
BUILD_PACKAGES = ("cloudpickle", "psutil", "pyyaml", "cffi", "packaging", "wheel", "setuptools")
DEADLINE_SECONDS = 3600

# `import horovod.torch` succeeds without the extension, so the check reduces a tensor.
CHECK = """
import sys, torch, horovod.torch as hvd
assert hvd.gloo_built(), "built without Gloo"
assert hvd.mpi_built() or sys.argv[1] == "gloo", "built without MPI"
hvd.init()
assert hvd.allreduce(torch.full((3,), 2.0)).tolist() == [2.0] * 3
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--without-mpi", action="store_true", help="build with Gloo alone")
    parser.add_argument("--force", action="store_true", help="build again, ignoring the cache")


def run(args: argparse.Namespace) -> int:
    install(mpi=not args.without_mpi, force=args.force)
    return 0


def install(mpi: bool, force: bool = False) -> None:
    """Install a working Horovod into this interpreter, from the cache when possible."""
    if not force and _why_broken(mpi) is None:
        print(f"Horovod {importlib.metadata.version('horovod')} is installed and works.")
        return
    cache = _cache_folder(mpi)
    if force or not any(cache.glob("*.whl")):
        if missing := missing_tools(mpi):
            raise CommandError("Horovod cannot be built here. Missing:\n  " + "\n  ".join(missing))
        cache.mkdir(parents=True, exist_ok=True)
        _build(cache, mpi)
    wheel = next(cache.glob("*.whl"))
    log = cache / "install.log"
    _pip("Installing the wheel", ["install", "--force-reinstall", "--no-deps", str(wheel)], log)
    _pip("Installing its dependencies", ["install", *BUILD_PACKAGES], log)
    if (reason := _why_broken(mpi)) is not None:
        raise CommandError(
            f"Horovod was installed from {wheel} but does not work:\n{reason}\n"
            "Run `ascwfbp install-horovod --force` to build it again."
        )
    print(f"Horovod {VERSION} is installed and works, with Gloo{' and MPI' if mpi else ''}.")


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


def _why_broken(mpi: bool) -> str | None:
    command = [sys.executable, "-c", CHECK, "mpi" if mpi else "gloo"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    except subprocess.TimeoutExpired:
        return "an all-reduce on one rank did not finish in 180 s"
    return None if done.returncode == 0 else done.stderr.strip()[-2000:]


def _cache_folder(mpi: bool) -> Path:
    """One folder for each combination of things that the binary depends on."""
    options = sorted(item for item in os.environ.items() if item[0].startswith("HOROVOD_"))
    compiler = shutil.which("mpicxx") if mpi else None
    detail = repr((EDITS, options, compiler and os.path.realpath(compiler))).encode()
    parts = (
        f"horovod-{VERSION}",
        f"torch-{importlib.metadata.version('torch')}",
        sys.implementation.cache_tag,
        platform.machine(),
        "mpi" if mpi else "gloo",
        hashlib.sha256(detail).hexdigest()[:8],
    )
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "ascwfbp" / "-".join(parts)


def _build(cache: Path, mpi: bool) -> None:
    log = cache / "build.log"
    _pip("Installing build tools", ["install", *BUILD_PACKAGES], log)
    # Not inside the cache: Horovod's CMake files read the source path as a regular expression,
    # and misplace the extension when it holds the "+" of a torch version.
    with tempfile.TemporaryDirectory() as scratch:
        plain = ["--no-deps", "--no-build-isolation"]
        fetch = ["download", *plain, "--no-binary", "horovod", "-d", scratch, f"horovod=={VERSION}"]
        _pip("Downloading the source", fetch, log)
        source = _unpack(next(Path(scratch).glob("*.tar.gz")))
        _patch(source)
        build = ["wheel", "-v", *plain, "-w", scratch, str(source)]
        _pip("Compiling (a few minutes)", build, log, _build_environment(mpi))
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


def _patch(source: Path) -> None:
    for name, old, new in EDITS:
        path = source / name
        path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def _build_environment(mpi: bool) -> dict[str, str]:
    return {
        "MAKEFLAGS": f"-j{min(psutil.cpu_count() or 1, 8)}",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled libraries otherwise.
        **os.environ,
        # From gcc 13 on, the standard headers no longer bring <cstdint> with them.
        "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} -include cstdint",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }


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
        lines = log.read_text(errors="replace").splitlines()
        errors = [line[:300] for line in lines if "error" in line.lower()] or lines[-10:]
        raise CommandError(f"{title} failed. From {log}:\n" + "\n".join(errors[:10]))
