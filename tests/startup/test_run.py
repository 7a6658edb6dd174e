"""`-m ascwfbp.run`, on scripts that know nothing of it."""

import os
import sys

import pytest
import torch
from launching import RANKS, ROOT, command, facts_in, run

SCRIPT = RANKS / "unmodified.py"
OURS, TORCHS = "ascwfbp.frontends.ddp.wrapper", "torch.nn.parallel.distributed"


def torchrun(folder, *arguments, **environment):
    folder.mkdir(exist_ok=True)
    outcome = run(command("torchrun", 2, *arguments, cold=True), folder, **environment)
    assert outcome.status == 0, outcome.output
    return outcome.output


def test_it_gives_ddps_weights_and_the_script_sees_no_difference(tmp_path):
    job, folders = (SCRIPT, 32, "seeded"), (tmp_path / "ours", tmp_path / "stock")
    assert "tuning is finished" in torchrun(folders[0], "-m", "ascwfbp.run", *job)
    torchrun(folders[1], *job)
    assert [facts_in(folder, "class") for folder in folders] == [[OURS] * 2, [TORCHS] * 2]
    for fact in ("main", "is_the_name"):
        assert facts_in(folders[0], fact) == facts_in(folders[1], fact)
    torch.testing.assert_close(*(facts_in(f, "weights") for f in folders), rtol=0, atol=1e-5)


def test_flags_reach_a_subclass_in_ranks_that_the_script_spawns(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('the site has its say')")
    flags = ["--wire", "int8", "--timeout=60"]
    job = [sys.executable, "-m", "ascwfbp.run", *flags, SCRIPT, "3", "spawns", "subclass", "--wire"]
    outcome = run(job, tmp_path, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert outcome.status == 0 and outcome.output.count("the site has its say") >= 4, outcome.output
    assert facts_in(tmp_path, "class") == [OURS] * 2
    assert [list(formats) for formats in facts_in(tmp_path, "formats")] == [["int8"]] * 2


@pytest.mark.slow
def test_a_module_that_builds_no_wrapper_is_told_so(tmp_path):
    job = "-m", "ascwfbp.run", "-m", "unmodified", 2, "unwrapped"
    assert torchrun(tmp_path, *job, PYTHONPATH=str(RANKS)).count("nothing was changed") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning"])
def test_a_stock_framework_runs_on_our_engine(name, tmp_path):
    """Lightning starts its second rank by itself."""
    job = "-m", "ascwfbp.run", RANKS / "unmodified_framework.py", name
    launch = (
        command("torchrun", 2, *job, cold=True) if name != "lightning" else [sys.executable, *job]
    )
    outcome = run(launch, tmp_path, 200)
    assert outcome.status == 0 and "optimal schedule" in outcome.output, outcome.output


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["-m", "ascwfbp.run"]])
def test_the_example(how, tmp_path):
    output = torchrun(tmp_path, *how, ROOT / "examples" / "ddp.py", *["--stock"] * bool(how))
    assert "as rows" in output and "step  60" in output


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "give a script"),
        (["absent.py"], "absent.py was not found"),
        (["--overlap", SCRIPT], "unrecognized arguments: --overlap"),
        (["--wire", "int3", SCRIPT], "wire is 'int3'"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_starts(arguments, text, tmp_path):
    outcome = run([sys.executable, "-m", "ascwfbp.run", *arguments], tmp_path)
    assert outcome.status == 2 and text in outcome.output and "Traceback" not in outcome.output


def test_a_python_that_would_ignore_it_is_refused(tmp_path):
    outcome = run([sys.executable, "-E", "-m", "ascwfbp.run", SCRIPT], tmp_path)
    assert outcome.status == 2 and "would run on torch's DDP" in outcome.output
