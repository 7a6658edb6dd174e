"""The integrations against the real frameworks on torch's DDP."""

import subprocess
import sys

import pytest
from launching import ROOT, again, command, launches, only, run, under
from ranks import frameworks
from ranks.jobs import cases_of

SLOW = [name for name in cases_of(frameworks) if "pretrained" in name or "tuned" in name]
QUICK = [name for name in cases_of(frameworks) if name not in SLOW]


def named(setting, name):
    return pytest.param(*setting.values, marks=setting.marks, id=name)


quick = launches("frameworks", named(under("torchrun", 2, only(*QUICK)), "quick"))
slow = launches("frameworks", named(again("torchrun", 2, only(*SLOW)), "slow"))


@pytest.mark.parametrize("case", QUICK)
def test_like_stock(quick, case):
    quick.check(case)


@pytest.mark.parametrize("case", SLOW)
def test_like_stock_for_longer(slow, case):
    slow.check(case)


def test_no_framework_loads_unless_its_module_does():
    code = (
        "import sys, ascwfbp.integrations.door, ascwfbp.startup.changes;"
        "print({'accelerate', 'lightning', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=100) == b"set()\n"


@pytest.mark.horovod
def test_a_framework_that_misses_the_other_ranks_is_refused(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from ascwfbp.integrations.accelerate import *\nAccelerator(cpu=True)")
    outcome = run(command("horovod-gloo", 2, script), tmp_path)
    assert outcome.status and "same batches. Launch with torchrun" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning"])
def test_the_example_fine_tunes_a_pretrained_model(name, tmp_path):
    job = ROOT / "examples" / f"with_{name}.py", "--steps", "5"
    launch = [sys.executable, *job] if name == "lightning" else command("torchrun", 2, *job)
    outcome = run(launch, tmp_path, 300)
    assert outcome.status == 0 and "loss" in outcome.output, outcome.output
