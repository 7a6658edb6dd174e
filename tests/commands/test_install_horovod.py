"""The build itself runs in `make test`'s set-up. These are its choices and refusals."""

import importlib.util
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ascwfbp.commands.cli import main
from ascwfbp.commands.install_horovod import command as install_horovod
from ascwfbp.commands.install_horovod import cuda_toolkit
from ascwfbp.commands.install_horovod.cuda_toolkit import NoToolkitError, Toolkit, find_toolkit
from ascwfbp.commands.install_horovod.recipe import choose_recipe
from ascwfbp.commands.processes import CommandError

# A tensor that claims to be on a GPU gets as far as Horovod's choice of a function for it.
BROADCAST_FROM_GPU = """
import torch, horovod.torch as hvd
from torch._subclasses.fake_tensor import FakeTensorMode
hvd.init()
with FakeTensorMode():
    hvd.broadcast_parameters({"weight": torch.empty(3, device="cuda")}, 0)
"""


@pytest.fixture
def no_toolkit(tmp_path, monkeypatch):
    """A CUDA build of torch, on a machine with no nvcc."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda_toolkit, "USUAL_PLACE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in (*cuda_toolkit.HOME_VARIABLES, "HOROVOD_GPU_OPERATIONS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def toolkit():
    if (nvcc := shutil.which("nvcc")) is None:
        pytest.skip("there is no CUDA toolkit")
    found = cuda_toolkit._identify(Path(nvcc))
    try:
        return find_toolkit(found.version)
    except NoToolkitError as reason:
        pytest.skip(str(reason))


def test_missing_tools_are_named_before_anything_is_downloaded(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert main(["install-horovod", "--force"]) == 2
    message = capsys.readouterr().err
    assert all(f"apt-get install {name}" in message for name in ("g++", "cmake", "libopenmpi-dev"))
    assert not list(tmp_path.iterdir())


def test_another_source_package_is_refused(tmp_path):
    archive = tmp_path / "horovod-0.28.1.tar.gz"
    archive.write_bytes(b"something else")
    with pytest.raises(CommandError, match="SHA-256"):
        install_horovod._unpack(archive)


def test_without_a_toolkit_the_build_is_for_the_cpu(no_toolkit):
    recipe = choose_recipe(mpi=True, cuda=True)
    assert recipe.toolkit is None and "there is no CUDA toolkit" in recipe.why_no_toolkit


@pytest.mark.parametrize("name", ["HOROVOD_GPU_OPERATIONS", "HOROVOD_GPU_ALLREDUCE"])
@pytest.mark.parametrize(
    ("options", "reason"),
    [([], "there is no CUDA toolkit"), (["--without-cuda"], "--without-cuda was given")],
)
def test_gpu_operations_are_never_dropped(no_toolkit, monkeypatch, capsys, name, options, reason):
    monkeypatch.setenv(name, "NCCL")
    assert main(["install-horovod", *options]) == 2
    said = capsys.readouterr().err
    assert f"{name}=NCCL asks for a Horovod with CUDA, but {reason}" in said
    assert f"Unset {name}" in said


def test_a_named_toolkit_is_not_replaced_by_another(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    with pytest.raises(NoToolkitError, match=r"HOROVOD_CUDA_HOME is .*, which has no bin/nvcc"):
        find_toolkit("13.0")


def test_a_script_for_nvcc_leads_to_its_toolkit(toolkit, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (script := tmp_path / "bin" / "nvcc").write_text(f'#!/bin/sh\n{toolkit.home}/bin/nvcc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    assert find_toolkit(toolkit.version) == toolkit


def test_a_toolkit_of_another_major_version_is_passed_over(toolkit):
    with pytest.raises(NoToolkitError, match=f"CUDA {toolkit.version}, but .* with CUDA 9.2"):
        find_toolkit("9.2")


def test_a_toolkit_that_cannot_compile_is_passed_over(toolkit, monkeypatch):
    monkeypatch.setenv("CXX", "/absent/g++")
    with pytest.raises(NoToolkitError, match="cannot build a small program"):
        find_toolkit(toolkit.version)


def test_the_cache_tells_builds_apart(no_toolkit, monkeypatch):
    plain = choose_recipe(mpi=True, cuda=True)
    changes = [{}, {"mpi": False}, {"torch_version": "2.0.0"}, {"torch_cuda": "12.8"}]
    changes += [{"toolkit": Toolkit(Path(home), "13.0")} for home in ("/one", "/other")]
    folders = {replace(plain, **change).folder() for change in changes}
    assert choose_recipe(mpi=True, cuda=False).folder() == plain.folder()
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    assert len(folders | {plain.folder()}) == len(changes) + 1


@pytest.mark.horovod
def test_a_build_for_the_cpu_gives_the_way_round(capsys):
    hvd_facts = "import horovod.torch as hvd; raise SystemExit(hvd.cuda_built())"
    if not torch.version.cuda or python(hvd_facts).returncode:
        pytest.skip("needs a CUDA build of torch, and a Horovod without CUDA")
    refusal = python(BROADCAST_FROM_GPU).stderr.splitlines()[-1]
    assert refusal.startswith("ValueError: This Horovod was built for CPU tensors only")
    assert main(["install-horovod", "--without-mpi", "--without-cuda"]) == 0
    command = capsys.readouterr().out
    assert main(["doctor", "horovod"]) == 0
    doctor = " ".join(capsys.readouterr().out.split())
    assert "takes no CUDA tensors" in command and "takes no CUDA tensors" in doctor
    for said in (refusal, command, doctor):
        assert "ascwfbp.broadcast_parameters" in said and "tensor.cpu()" in said


@pytest.mark.horovod
def test_horovod_without_its_extension_says_so(tmp_path, monkeypatch):
    installed = Path(importlib.util.find_spec("horovod").origin).parent
    shutil.copytree(installed, tmp_path / "horovod", ignore=shutil.ignore_patterns("*.so"))
    monkeypatch.chdir(tmp_path)
    said = python("import horovod.torch as hvd; hvd.init()").stderr
    assert "its compiled extension is missing. Run `ascwfbp install-horovod`" in said
    with pytest.raises(install_horovod.BrokenError, match="compiled extension is missing"):
        install_horovod._check(choose_recipe(mpi=False, cuda=False))


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=180)
