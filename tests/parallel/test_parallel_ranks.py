"""Layouts on real ranks."""

import re

import pytest
from launching import ROOT, again, command, launches, only, run
from ranks import layouts, layouts_3d
from ranks.jobs import cases_of

QUICK = [name for name in cases_of(layouts) if name.startswith(("mlp", "cnn", "checkpoints"))]
REST = [name for name in cases_of(layouts) if name not in QUICK]

on_four = launches("layouts", pytest.param(("torchrun", 4, only(*QUICK)), id="quick"))
for_longer = launches("layouts", pytest.param(("torchrun", 4, only(*REST)), id="rest"))
on_eight = launches("layouts_3d", again("torchrun", 8))


@pytest.mark.parametrize("case", QUICK)
def test_layouts(on_four, case):
    on_four.check(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", REST)
def test_more_layouts(for_longer, case):
    for_longer.check(case)


@pytest.mark.parametrize("case", cases_of(layouts_3d))
def test_three_dimensions(on_eight, case):
    on_eight.check(case)


@pytest.mark.slow
@pytest.mark.horovod
def test_the_example_learns_under_horovodrun(tmp_path):
    outcome = run(command("horovod-gloo", 2, ROOT / "examples" / "parallelize.py"), tmp_path)
    assert outcome.status == 0, outcome.output
    assert float(re.search(r"step 30: loss (\S+)", outcome.output)[1]) < 1.5
