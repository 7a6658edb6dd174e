"""Layouts on real ranks."""

import re

import pytest
from launching import ROOT, again, command, launches, run, under
from ranks import layouts, layouts_3d
from ranks.jobs import cases_of

on_four = launches("layouts", under("torchrun", 4))
on_eight = launches("layouts_3d", again("torchrun", 8))


@pytest.mark.parametrize("case", cases_of(layouts))
def test_layouts(on_four, case):
    on_four.check(case)


@pytest.mark.parametrize("case", cases_of(layouts_3d))
def test_three_dimensions(on_eight, case):
    on_eight.check(case)


@pytest.mark.horovod
def test_the_example_learns_under_horovodrun(tmp_path):
    outcome = run(command("horovod-gloo", 2, ROOT / "examples" / "parallelize.py"), tmp_path)
    assert outcome.status == 0, outcome.output
    assert float(re.search(r"step 30: loss (\S+)", outcome.output)[1]) < 1.5
