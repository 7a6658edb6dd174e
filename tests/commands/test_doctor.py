"""`ascwfbp doctor`, on this installation and beside broken ones."""

import os

import pytest
from launching import ENVIRONMENT

from ascwfbp.commands.cli import main
from ascwfbp.commands.doctor.probes import check_interface

MISMATCH = "Framework pytorch installed with version 1.0 but found version 2.0."


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setenv("PATH", ENVIRONMENT["PATH"])

    def run(*arguments):
        status = main(["doctor", *arguments])
        return status, " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def shadow(tmp_path, monkeypatch):
    """Put a package of this name ahead of the installed one."""

    def write(package, module, source):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        (tmp_path / package / f"{module}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return write


@pytest.mark.horovod
@pytest.mark.mpi
def test_a_working_installation_passes_even_as_one_rank_of_a_job(doctor, monkeypatch):
    for name, value in {"CONTROLLER": "gloo", "RANK": "1", "SIZE": "2"}.items():
        monkeypatch.setenv(f"HOROVOD_{name}", value)
    status, said = doctor("--interface", "lo")
    assert status == 0, said
    for line in ("ok torch", "ok horovod", "ok mpi Two ranks met", "nccl", "warning interface"):
        assert line in said


@pytest.mark.parametrize(
    ("source", "seconds", "fact"),
    [
        ("", 60, "its torch extension is missing"),
        ("raise ImportError('undefined symbol: \\x1b[2J')", 60, "undefined symbol: \\x1b[2J"),
        (f"import warnings; init = warnings.warn({MISMATCH!r})", 60, "another version of torch"),
        ("import os; print('bad', flush=True); os.kill(os.getpid(), 9)", 60, "Killed. Its last"),
        ("import time; time.sleep(100)", 0.5, "did not finish in 0.5 s"),
    ],
    ids=["missing", "unloadable", "mismatched", "crashing", "hanging"],
)
def test_a_broken_horovod(doctor, shadow, source, seconds, fact):
    shadow("horovod", "torch", source)
    status, said = doctor("horovod", "--timeout", str(seconds))
    assert status == 1 and said.startswith("FAILED horovod") and fact in said
    assert "Fix: Run `ascwfbp install-horovod --force`" in said


def test_a_broken_torch_is_blamed_for_the_checks_that_need_it(doctor, shadow):
    shadow("torch", "__init__", "raise OSError('libtorch.so is missing')")
    status, said = doctor("torch", "nccl", "interface", "--interface", "lo")
    assert status == 1 and "libtorch.so is missing" in said
    assert said.count("as torch does not load") == 2


@pytest.mark.mpi
def test_an_mpirun_whose_ranks_do_not_meet(doctor, tmp_path, monkeypatch):
    foreign = tmp_path / "mpirun"
    foreign.write_text('#!/bin/sh\nshift 2\nexec "$@"\n')
    foreign.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    status, said = doctor("mpi")
    assert status == 1 and "did not meet" in said and "--no-binary mpi4py" in said


def test_an_optional_part_that_is_absent_is_no_failure(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    status, said = doctor("MPI")
    assert status == 0 and said.startswith("absent mpi") and "openmpi-bin" in said


def test_a_variable_that_names_no_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,ib9")
    finding = check_interface("lo")
    assert finding.state == "FAILED" and "GLOO_SOCKET_IFNAME names ib9" in finding.fact


def test_an_unknown_check_is_refused(capsys):
    assert main(["doctor", "gpu"]) == 2
    assert "Choose from torch, horovod" in capsys.readouterr().err
