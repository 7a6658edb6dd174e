"""A fault on one rank becomes an error that names it on the others, and every process ends."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from launching import ENVIRONMENT, RANKS, ROOT, again, command, python, run, under

SCRIPT = RANKS / "faulty.py"


def errors_in(folder):
    return {int(p.name.split(".")[1]): json.loads(p.read_text()) for p in folder.glob("error.*")}


def without_launcher(folder, fault, victim, *mode, script=SCRIPT):
    """Three ranks that nobody ends for them. Returns each survivor's status and output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        **ENVIRONMENT,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "3",
    }
    processes = [
        subprocess.Popen(
            [*python(), script, "none", fault, str(victim), "gloo", *mode],
            cwd=folder,
            env={**shared, "RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        for rank in range(3)
    ]
    try:
        outputs = {r: p.communicate(timeout=50)[1] for r, p in enumerate(processes) if r != victim}
        return {rank: (processes[rank].returncode, text) for rank, text in outputs.items()}
    finally:
        for process in processes:
            process.kill()
            process.communicate(timeout=10)


@pytest.mark.parametrize(
    ("fault", "victim", "message"),
    [
        ("killed", 2, "connection broke. No word from rank 2:"),
        pytest.param("killed", 0, "Rank 0 has ended", marks=pytest.mark.slow),
        ("frozen", 1, "timeout=3 s. No word from rank 1:"),
        pytest.param("frozen", 0, "Rank 0 has ended, is frozen", marks=pytest.mark.slow),
        ("raises", 1, "Rank 1 raised KeyError: 'bad batch'"),
        pytest.param("raises", 0, "Rank 0 raised KeyError: 'bad batch'", marks=pytest.mark.slow),
        pytest.param("skips", 2, "No word from rank 2:", marks=pytest.mark.slow),
        ("finishes", 1, r"Training has ended on rank 1\..*ascwfbp\.join"),
    ],
)
def test_survivors_name_the_step_the_group_and_the_rank(tmp_path, fault, victim, message):
    for rank, (status, output) in without_launcher(tmp_path, fault, victim).items():
        assert status == 1 and "Traceback" in output, output
        pattern = rf"CommunicationError: Step 5, group \d of 8 .* on rank {rank}\..*{message}"
        assert re.match(pattern, errors_in(tmp_path)[rank]), output


@pytest.mark.parametrize(
    ("fault", "victim", "mode", "message"),
    [
        pytest.param(
            "killed", 2, "overlap", "the agreement .* No word from rank 2:", marks=pytest.mark.slow
        ),
        pytest.param("raises", 0, "overlap", "Rank 0 raised KeyError", marks=pytest.mark.slow),
        ("frozen", 1, "overlap+shard", "timeout=3 s. No word from rank 1:"),
        ("killed-late", 2, "overlap", r"group \d of 8 .* No word from rank 2:"),
        ("killed-late", 1, "shard", "gathering the weights.* No word from rank 1:"),
    ],
)
def test_a_fault_in_a_split_update(tmp_path, fault, victim, mode, message):
    for rank, (status, output) in without_launcher(tmp_path, fault, victim, mode).items():
        assert status == 1, output
        assert re.match(f"CommunicationError: Step 5, .*{message}", errors_in(tmp_path)[rank]), (
            output
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("killed", "No word from rank 2:"),
        ("frozen", "timeout=3 s. No word from rank 2:"),
        ("raises", "Rank 2 raised KeyError: 'bad batch'"),
        ("finishes", r"Training has ended on rank 2\..*model\.join"),
    ],
)
def test_a_fault_under_the_wrapper(tmp_path, fault, message):
    script = RANKS / "faulty_wrapper.py"
    for status, output in without_launcher(tmp_path, fault, 2, script=script).values():
        assert status == 1 and re.search(f"CommunicationError: .*{message}", output), output
        assert "Took step 4." in output and "Took step 5." not in output, output


def test_a_rank_that_dies_while_a_lane_opens_is_named_at_once(tmp_path):
    for status, output in without_launcher(tmp_path, "killed-connecting", 2).values():
        assert status == 1 and re.search("Opening a lane .* No word from rank 2", output), output


def test_a_rank_that_never_builds_its_optimizer_is_named(tmp_path):
    for status, output in without_launcher(tmp_path, "absent", 2).values():
        assert status == 1 and "No word from rank 2. Every rank must build" in output, output


def test_no_thread_of_ours_aborts_the_exit(tmp_path):
    outcome = run(command("torchrun", 2, RANKS / "busy_exit.py"), tmp_path)
    assert outcome.status == 0, outcome.output


@pytest.mark.parametrize(
    "setting",
    [under("horovod-gloo", "raises"), under("torchrun", "ends"), again("mpirun", "raises")],
)
def test_an_exit_handler_finishes_its_checkpoint(tmp_path, setting):
    launcher, ending = setting
    outcome = run(command(launcher, 2, RANKS / "exiting.py", ending), tmp_path)
    assert outcome.status is not None and bool(outcome.status) == (ending == "raises")
    assert [(tmp_path / f"saved.{rank}").read_text() for rank in (0, 1)] == ["8"] * 2, (
        outcome.output
    )


def test_ctrl_c_ends_a_wait(tmp_path):
    for rank, (status, output) in without_launcher(tmp_path, "ctrl-c", 1).items():
        assert status in (1, -signal.SIGINT) and "KeyboardInterrupt" in output, output
        assert rank in errors_in(tmp_path), output  # Written only if the weights were intact.


@pytest.mark.parametrize(
    "setting",
    [
        again("horovod-gloo", "frozen", "gloo"),
        under("horovod-gloo", "raises", "gloo"),
        again("horovod-mpi", "frozen", "mpi"),
        again("horovod-mpi", "raises", "mpi"),
        under("mpirun", "frozen", "mpi"),
        again("mpirun", "raises", "mpi"),
        under("mpirun", "killed", "mpi"),
        again("mpirun", "finishes", "mpi"),
    ],
)
def test_the_launcher_ends_with_a_failure(tmp_path, setting):
    launcher, fault, transport = setting
    outcome = run(command(launcher, 2, SCRIPT, launcher, fault, 1, transport), tmp_path, 80)
    assert outcome.status not in (0, None), outcome.output
    expected = {"raises": "bad batch", "killed": "Killed"}.get(fault, r"Step 5, .* rank 1\b")
    assert re.search(expected, outcome.output), outcome.output
    assert "AssertionError" not in outcome.output, outcome.output
    if fault in ("frozen", "finishes"):  # After the others, the launcher ends rank 0 at once.
        assert errors_in(tmp_path).get(0, "").startswith("CommunicationError"), outcome.output


@pytest.mark.horovod
@pytest.mark.parametrize("transport", ["gloo", pytest.param("mpi", marks=pytest.mark.mpi)])
@pytest.mark.slow
def test_a_lost_link_is_an_error(tmp_path, transport):
    testbed = ["ascwfbp", "testbed", "--hosts", "3", "--rate", "1gbit", "--launcher", transport]
    if (probe := run([*testbed, "--", "true"], tmp_path)).status != 0:
        assert not os.environ.get("CI"), probe.output
        pytest.skip(probe.output)
    script = [sys.executable, str(SCRIPT), "horovod", "cut", "2", transport]
    outcome = run([*testbed, "--", *script], tmp_path, 100)
    assert outcome.status not in (0, None), outcome.output
    assert "No word from rank 2:" in errors_in(tmp_path)[0], outcome.output


@pytest.mark.slow
def test_a_short_soak_survives_each_fault_and_a_replaced_rank(tmp_path):
    soak = [sys.executable, "-m", "experiments.soak", "--steps", "100", "--faults", "6"]
    outcome = run(soak, tmp_path, 200, PYTHONPATH=str(ROOT))
    assert outcome.status == 0, outcome.output[-6000:]
    assert re.search(r"killed +1 +3 +3 ", outcome.output), outcome.output[-6000:]
