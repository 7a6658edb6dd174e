"""Real tools fail, mostly under real pip, and the message holds the cause and nothing else."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from ascwfbp.commands.install_horovod import build_failures as failures
from ascwfbp.commands.install_horovod.command import _pip
from ascwfbp.commands.processes import CommandError

pytestmark = pytest.mark.horovod  # Its build brought the compiler, CMake and setuptools.

SETUP = """
import subprocess, setuptools
print("-- Looking for strerror_r - found. Change these calls to avoid build errors.", flush=True)
subprocess.check_call(["cmake", "-S", ".", "-B", "out"])
subprocess.check_call(["cmake", "--build", "out", "--verbose"])
"""
PROJECT = "cmake_minimum_required(VERSION 3.13)\nproject(p CXX)\nadd_executable(p error.cc)\n"
MAIN = "int main() {}\n"


def options(text):
    return f"target_compile_options(p PRIVATE {text})"


CASES = {
    "first compiler error": (
        "int main() { return first; }\nint other() { return second; }\n",
        options("-Werror"),
        "error.cc:1:21: error:",
        failures.COMPILER_FIX,
    ),
    "linker": (
        "void f();\nint main() { f(); }\n",
        "",
        "undefined reference",
        failures.COMPILER_FIX,
    ),
    "full disk": (MAIN, options("-Wa,-al=/dev/full"), "No space left", failures.DISK_FIX),
    "killed compiler": (
        MAIN,
        options('-wrapper "sh,-c,kill -9 $$"'),
        "Killed signal terminated",
        failures.MEMORY_FIX,
    ),
    "old compiler": (MAIN, options("-std=c++99"), "-std=c++99", failures.OLD_COMPILER_FIX),
    "no MPI": (
        MAIN,
        "set(MPI_CXX_COMPILER false)\nset(PKG_CONFIG_EXECUTABLE false)\n"
        "set(MPI_SKIP_GUESSING ON)\nfind_package(MPI REQUIRED)",
        "Could NOT find MPI",
        failures.MPI_FIX,
    ),
    "CMake's whole block": (
        MAIN,
        'message(FATAL_ERROR "First part.\\nSecond part.")',
        "Second part.",
        failures.CMAKE_FIX,
    ),
}


def failure_of(folder, *arguments, **environment):
    with pytest.raises(CommandError) as caught:
        _pip("It", list(arguments), folder / "pip.log", {**os.environ, **environment})
    return str(caught.value)


@pytest.mark.parametrize(("source", "cmake", "cause", "fix"), CASES.values(), ids=CASES)
def test_a_failed_build(tmp_path, source, cmake, cause, fix):
    for name, text in {"setup.py": SETUP, "CMakeLists.txt": PROJECT + cmake}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "error.cc").write_text(source)
    said = failure_of(tmp_path, "wheel", "-v", "--no-deps", "--no-build-isolation", str(tmp_path))
    assert cause in said and fix in said and str(tmp_path / "pip.log") in said, said
    for noise in ("strerror", "second;", "subprocess", "errors occurred", "make: ***"):
        assert noise not in said


def test_torchs_own_complaint_about_the_standard():
    from torch.utils.cpp_extension import include_paths

    command = [shutil.which("c++"), "-std=c++14", "-E", "-o", os.devnull, "-xc++", "-"]
    command += [f"-I{path}" for path in include_paths()]
    source = "#include <ATen/ATen.h>\n"
    done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)
    cause, fix = failures.explain(done.stderr)
    assert "#error" in cause and fix == failures.OLD_COMPILER_FIX


def test_an_index_that_does_not_answer(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{deaf.getsockname()[1]}/simple"
        fetch = ["download", "--retries=1", "--disable-pip-version-check", "-i", index, "horovod"]
        said = failure_of(tmp_path, *fetch, PIP_CONFIG_FILE=os.devnull, no_proxy="127.0.0.1")
    assert "connection broken" in said and failures.NETWORK_FIX in said, said


def test_an_unknown_failure_shows_the_end_of_the_log():
    command = [sys.executable, "-m", "pip", "wheel", "--no-such-option"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    cause, fix = failures.explain(done.stderr)
    assert cause.endswith("no such option: --no-such-option") and "No cause was recognized" in fix
