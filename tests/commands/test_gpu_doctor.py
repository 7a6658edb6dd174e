"""`ascwfbp doctor --gpu`, with no GPU and with a simulated one. test_cuda.py has a real one's."""

import json
import sys

import pytest
from launching import command, run
from simulating import needs_simulation, simulated

from ascwfbp.commands.cli import main
from ascwfbp.commands.doctor.gpu import command as gpu
from ascwfbp.commands.doctor.gpu.catalog import CHECKS

COMPILING = ["program", "compile"]
SABOTAGE = """
import os, sys, time
from ascwfbp.reducer.packer import Packer
from ascwfbp.commands.doctor.gpu import rank
Packer.scale_sum = lambda *_: None
rank.CHECKS["uneven"] = lambda device: os._exit(7)
rank.CHECKS["scaler"] = lambda device: time.sleep(600)
rank.main(*sys.argv[1:])
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def examine(*arguments, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        status = main(["doctor", "--gpu", *arguments])
        result = json.loads((tmp_path / gpu.OUTPUT).read_text())
        return status, " ".join(capsys.readouterr().out.split()), result

    return examine


def test_with_no_gpu_it_says_so_and_does_not_pass(doctor):
    status, said, result = doctor(CUDA_VISIBLE_DEVICES="")
    assert status == 1 and "nothing was checked" in said
    assert (result["kind"], result["version"], result["passed"]) == ("gpu doctor", 1, False)
    assert result["machine"]["gpus"] == 0 and result["checks"] == {}


@needs_simulation
@pytest.mark.slow
def test_two_ranks_share_one_gpu_and_pass(doctor):
    names = [name for name in CHECKS if name not in COMPILING]
    status, said, result = doctor(*names, "--timeout", "900", **simulated(gpus=1))
    checks = result["checks"]
    assert status == 0 and result["passed"] and "posing as two hosts" in said, said
    assert {name: check["state"] for name, check in checks.items()} == dict.fromkeys(names, "ok")
    assert checks["collectives"]["transport"] == "nccl"
    waits = checks["waits"]
    assert (waits["gpu_waits"], waits["network_waits"]) == (0, 1)
    assert [len(times) for times in checks["speed"]["step_ms"].values()] == [5, 5, 5]


@pytest.mark.slow
@needs_simulation
def test_wrong_weights_and_a_crash_fail_and_the_rest_still_runs(doctor, monkeypatch):
    monkeypatch.setattr(gpu, "RANK", [sys.executable, "-c", SABOTAGE])
    status, _, result = doctor("gloo", "uneven", "--timeout", "600", **simulated())
    crash, weights = result["checks"].values()
    assert status == 1 and not result["passed"]
    assert crash["state"] == "FAILED" and "ended with status 7" in crash["fact"]
    assert weights["state"] == "FAILED" and "from one process's" in weights["fact"]


@pytest.mark.slow
@needs_simulation
def test_a_check_that_hangs_is_ended(doctor, monkeypatch):
    monkeypatch.setattr(gpu, "RANK", [sys.executable, "-c", SABOTAGE])
    status, _, result = doctor("scaler", "--timeout", "60", **simulated())
    assert status == 1 and "It hung" in result["checks"]["scaler"]["fact"]


@pytest.mark.slow
def test_the_checks_that_compile_pass_on_the_cpu(tmp_path):
    launch = command("torchrun", 2, "-m", gpu.RANK[-1], tmp_path, *COMPILING)
    outcome = run(launch, tmp_path, 400, CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 0, outcome.output[-4000:]
    results = [json.loads((tmp_path / f"{name}.0.json").read_text()) for name in COMPILING]
    assert [result["state"] for result in results] == ["ok", "ok"]


@pytest.mark.parametrize("content", [b"my notes", b"[1]", b'{"kind": "schedule"}', b"\xff\xfe"])
def test_a_file_that_is_not_its_result_is_kept(tmp_path, capsys, content):
    (tmp_path / "mine").write_bytes(content)
    assert main(["doctor", "--gpu", "-o", str(tmp_path / "mine")]) == 2
    assert "is not a gpu doctor file that ascwfbp wrote" in capsys.readouterr().err
    assert (tmp_path / "mine").read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--gpu torch", "there is no check 'torch'. Choose from collectives"),
        ("--gpu --interface eth0", "Leave --interface out"),
        ("-o result.json", "only --gpu writes a result"),
        ("--gpu -o /no/such/folder/result.json", "a file in a folder that exists"),
        ("--gpu -o .", "a file in a folder that exists"),
        ("--gpu --timeout 0", "Give more seconds"),
        ("tuned", "Add --gpu"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, error):
    assert main(["doctor", *arguments.split()]) == 2
    assert error in capsys.readouterr().err
