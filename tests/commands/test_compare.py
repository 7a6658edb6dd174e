"""`ascwfbp compare` on real jobs, and its judgement on given runs."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from launching import ENVIRONMENT, RANKS, command

from ascwfbp.commands.cli import main
from ascwfbp.commands.compare.runs import Run
from ascwfbp.commands.compare.verdict import judge, require_usable
from ascwfbp.commands.processes import CommandError

SCRIPT = RANKS / "unmodified.py"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """In a folder with an earlier run's files, which must be there afterwards as they were."""
    earlier = {"model.pt": "weights", "old/model.pt": "older", "out/checkpoint-1/x": "oldest"}
    for name, text in earlier.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, time.time() - 5))
    monkeypatch.chdir(tmp_path)
    for name in ("PATH", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, ENVIRONMENT[name])

    def call(flags, *job):
        launch = job[0] if isinstance(job[0], list) else command("torchrun", 2, *job, cold=True)
        status = main(["compare", *flags.split(), "--", *map(str, launch)])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    yield call
    assert {name: (tmp_path / name).read_text() for name in earlier} == earlier
    assert os.listdir(tmp_path / "out") == ["checkpoint-1"]
    others = (p for p in psutil.process_iter(["cwd"]) if p.pid != os.getpid())
    assert not [p for p in others if p.info["cwd"] == str(tmp_path)]


def test_an_unseeded_job_is_timed_and_stopped(compare, tmp_path):
    status, output = compare("--rounds 1", SCRIPT, 500, "slow-on-torchs", "saves-at-exit")
    assert status == 0 and "The losses agree: in 50 steps" in output, output
    assert float(output.split("torch's DDP  ")[1].split()[0]) >= 40
    assert "still tuning" not in output
    assert f"The job wrote to {tmp_path}/train.log." in output
    assert len((tmp_path / "train.log").read_text().split()) == 2 * 49


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "text"), [("torch.save", "save "), ("safetensors", "call save_file()")]
)
def test_the_job_is_stopped_before_it_saves(compare, habit, text):
    status, output = compare("--rounds 1", SCRIPT, 500, habit, "cheats")
    assert f"stopped early, as it was about to {text}" in output and "still tuning" in output
    assert status == 1 and "The losses differ" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "saver"),
    [("trainer", "save_model"), ("accelerate", "save_state"), ("lightning", "save_checkpoint")],
)
def test_a_framework_is_stopped_before_it_saves(compare, name, saver):
    job = RANKS / "unmodified_framework.py", name
    status, output = compare(
        "--rounds 1", *([[sys.executable, *job]] if name == "lightning" else job)
    )
    assert status == 0 and f".{saver}()" in output and "The losses agree" in output, output


GUARDED = """
import json, os, pathlib, shutil, sys, tempfile, torch
from ascwfbp.startup.saves import Guard
class Held(BaseException): ...
def hold(reason): raise Held(reason)
scratch = pathlib.Path("scratch").absolute()
Guard(scratch, (scratch / "written.jsonl").stat().st_mtime, hold)
def outcome(line):
    try: exec(line)
    except Held as held: return str(held).split()[0]
print(json.dumps([outcome(line) for line in json.loads(sys.argv[1])]))
"""
ACTS = {
    "open('model.pt', 'wb')": "overwrite",
    "pathlib.Path('old/../model.pt').write_text('')": "overwrite",
    "shutil.copy('old/model.pt', 'model.pt')": "overwrite",
    "os.remove(b'model.pt')": "delete",
    "os.truncate('model.pt', 0)": "delete",
    "shutil.rmtree('out')": "delete",
    "os.rename('old', 'older')": "move",
    "pathlib.Path('new').write_text('a'); pathlib.Path('new').write_text('b')": None,
    "os.replace('new', 'model.pt')": "replace",
    "os.replace('new', 'newer'); os.remove('newer')": None,
    "open('model.pt', 'a').close(); os.utime('model.pt')": None,
    "open('model.pt', 'w')": "overwrite",
    "open('model.pt', 'r+')": "open,",
    "__import__('numpy').memmap('model.pt')": "open,",
    "os.open('model.pt', os.O_WRONLY)": "open,",
    "torch.jit.script(torch.nn.Tanh()).save('model.pt')": "call",
    "torch.jit.trace(torch.nn.Tanh(), torch.ones(1)).save('model.pt')": "call",
    "torch.jit.save(torch.jit.script(torch.nn.Tanh()), 'model.pt')": "call",
    "torch.export.save(None, 'model.pt')": "call",
    "torch.onnx.export(torch.nn.Tanh(), (torch.ones(1),), 'model.pt')": "call",
    "__import__('torch.package').package.PackageExporter('model.pt')": "call",
    "torch.save(1, 'fresh.pt')": "save",
    "torch.save(1, f=open('fresh.pt', 'wb'))": "save",
    "torch.save(1, __import__('io').BytesIO()); torch.save(1, 'scratch/x')": None,
    "open(os.devnull, 'w').close(); open('model.pt').close()": None,
}


def test_what_the_guard_stops(compare, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "written.jsonl").touch()
    output = subprocess.check_output(
        [sys.executable, "-c", GUARDED, json.dumps([*ACTS])], timeout=100
    )
    assert dict(zip(ACTS, json.loads(output), strict=True)) == ACTS


@pytest.mark.parametrize(
    ("flags", "job", "text"),
    [
        ("", [], "give your launch command"),
        ("", ["train.py"], "train.py was not found"),
        ("--steps 3", ["true"], "--steps is 3. Give 11 to"),
        ("--wire int3", ["true"], "wire is 'int3'"),
        ("", ["true"], "took no step"),
        (
            "",
            ["sh", "-c", "echo no data; exit 3"],
            "failed with status 3. Its output ended with:\nno data",
        ),
        ("--seconds 0.2", ["sh", "-c", "sleep 100"], "took over 0.2 s"),
        ("", [sys.executable, "-m", "ascwfbp.run", SCRIPT], "does this itself"),
    ],
)
def test_a_job_that_cannot_be_compared(compare, flags, job, text):
    status, output = compare(flags, job)
    assert status == 2 and text in output


def steady(seconds, tuning=0, losses=None, **changes):
    times = [seconds * (1 + step % 3 / 100) * (9 if step < tuning else 1) for step in range(49)]
    flags = [step < tuning for step in range(50)]
    run = Run(0, 2, times, losses or [2.0] * 50, flags, [False] * bool(tuning), False, "")
    return replace(run, **changes)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.1, "2.00x"), (0.1, ": faster."), (0.201, "a tie"), (0.25, "slower")]
)
def test_only_tuned_steps_count_and_a_gap_inside_the_spread_is_a_tie(seconds, text):
    lines, _ = judge([steady(0.2)], [steady(seconds, tuning=28)])
    assert text in "\n".join(lines) and "steps 33 to 50" in lines[0]


@pytest.mark.parametrize(
    ("again", "ours", "text"),
    [
        (2.0, 2.001, "agree"),
        (2.0, 2.1, "differ"),
        (2.1, 2.1, "cannot be compared"),
        (2.0, math.nan, "differ"),
    ],
)
def test_losses_are_judged_against_ddps_own_scatter(again, ours, text):
    stock = [steady(0.2), steady(0.2, losses=[2.0] * 49 + [again])]
    lines, differ = judge(stock, [steady(0.1, 28, [2.0] * 49 + [ours])] * 2)
    assert f"The losses {text}" in lines[-1] and differ == (text == "differ")


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"tuning": [True] * 3, "held_for": "save x"}, "After 3 step.* was about to save x"),
        ({"tuning": [True] * 3, "held_for": None}, "After 3 step.* ended"),
        ({"ranks": 1}, "one rank"),
        ({"wrappers": []}, "built no DistributedDataParallel"),
        ({"wrappers": [True]}, "needs torch's DDP"),
        ({"has_optimizer": True}, "uses ascwfbp already"),
    ],
)
def test_a_run_that_shows_nothing_is_refused(changes, text):
    with pytest.raises(CommandError, match=text):
        require_usable(replace(steady(0.1, 28), **changes), is_ours=True)
