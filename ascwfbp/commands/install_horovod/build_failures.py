"""Finds the cause of a failure in a log of pip, CMake and the compiler, and says what to do."""

from __future__ import annotations

import re
import textwrap

MOST_LINES, MOST_CHARACTERS = 14, 300

DISK_FIX = (
    "A disk is full. Free 1 GB, or move the build with TMPDIR and its cache with XDG_CACHE_HOME."
)
MEMORY_FIX = (
    "The compiler was killed or ran out of memory. Each job takes about 2 GB, so run fewer: "
    "`MAKEFLAGS=-j1 ascwfbp install-horovod`."
)
OLD_COMPILER_FIX = (
    "The compiler is too old for this torch. Install a newer one and name it, as in "
    "`CC=gcc-12 CXX=g++-12 ascwfbp install-horovod`."
)
NETWORK_FIX = (
    "pip cannot reach its index. Check the network, the proxy and `pip config list`, or give it a "
    "folder of downloads with PIP_NO_INDEX=1 and PIP_FIND_LINKS."
)
MPI_FIX = "Run `apt-get install libopenmpi-dev openmpi-bin`, or pass --without-mpi."
NCCL_FIX = "Run `apt-get install libnccl-dev`, or put NCCL's folder in HOROVOD_NCCL_HOME."
CUDA_FIX = "Put the folder of a whole CUDA toolkit in CUDA_HOME, or pass --without-cuda."
COMPILER_FIX = (
    "Check CC, CXX, CXXFLAGS and LDFLAGS. If they are not at fault, Horovod does not build with "
    "this torch and compiler: docs/installing.md lists those that work. torchrun needs no Horovod."
)
CMAKE_FIX = "Install or correct what CMake names, and check the variables that start with HOROVOD_."
PIP_FIX = "Correct what pip names. It needs a virtual environment that you may write to."

# These explain whatever error follows from them, so they are looked for first.
_MACHINE = [
    (r"No space left on device|Disk quota exceeded", DISK_FIX),
    (
        r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9"
        r"|unable to execute command: Killed|ld terminated with signal 9|^make.*\*\*\*.* Killed$"
        r"|virtual memory exhausted|out of memory allocating",
        MEMORY_FIX,
    ),
]
_CMAKE_ERROR = r"^CMake Error.*(\n(  .*)?$)*"  # Its text is indented, and may have empty lines.
_COMPILER_ERROR = (
    r"^\S+(:\d+|\(\d+\)): (fatal |catastrophic )?error.*(\n +\d* \|.*)*"  # With the source line.
    r"|^(?!collect2)\S+: (fatal |internal compiler )?error: .*|^nvcc (fatal|error) .*"
    r"|^\S*ld(\.\w+)?: (cannot find|final link failed).*|^.*: undefined reference to .*"
)
# The fix for an error of CMake or the compiler, by what it mentions.
_TOPICS = [
    (
        r"C\+\+\d\d or later|need C\+\+\d\d|requires the language dialect"
        r"|unrecognized command.line option .-std=|too old version of GCC",
        OLD_COMPILER_FIX,
    ),
    (r"Could NOT find MPI|\bmpi\.h: No such file", MPI_FIX),
    (r"Could NOT find NCCL|\bnccl\.h: No such file", NCCL_FIX),
    (r"Python\.h: No such file", "Run `apt-get install python3-dev`."),
    (r"CUDA|nvcc|\.cu\(|cuda\w*\.h|-lcuda", CUDA_FIX),
]
_UNREACHABLE = r"^(WARNING: Retrying .* after connection broken|Could not fetch URL).*"
_NOT_FOUND = r"^ERROR: (No matching distribution|Could not install packages.*Max retries).*"
# pip's own error, or an exception of setup.py, and not the news that a child failed.
_PIP_ERROR = (
    r"^(ERROR|error): (?!subprocess-exited|metadata-generation|Failed (building|to build)).*"
    r"|^(?!subprocess\.)[\w.]+(Error|Exception): .*"
)


def explain(log: str) -> tuple[str, str]:
    """The lines that hold the cause, and a fix."""
    text = re.sub(r"(?m)^  ", "", re.sub(r"\x1b\[[\d;]*[mK]", "", log))  # pip indents a build.
    for pattern, fix in _MACHINE:
        if cause := _first(f"^.*?({pattern}).*", text):
            return cause, fix
    for pattern, usual in ((_CMAKE_ERROR, CMAKE_FIX), (_COMPILER_ERROR, COMPILER_FIX)):
        if found := re.search(pattern, text, re.MULTILINE):
            said = " ".join(found[0].split())  # CMake wraps its lines.
            fix = next((fix for topic, fix in _TOPICS if re.search(topic, said)), usual)
            return _shorten(found[0]), fix
    if _first(_NOT_FOUND, text) and (cause := _first(_UNREACHABLE, text)):
        return cause, NETWORK_FIX
    if cause := _first(_PIP_ERROR, text):
        return cause, PIP_FIX
    last = "\n".join(text.strip().splitlines()[-MOST_LINES:])
    return _shorten(last), "No cause was recognized, so these are the last lines of the log."


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return _shorten(found[0]) if found else ""


def _shorten(text: str) -> str:
    lines = [line[:MOST_CHARACTERS] for line in text.splitlines() if line.strip()]
    return textwrap.dedent("\n".join(lines[:MOST_LINES]))
