"""What a release has written opens whole. Commit f9b81b7 wrote the files in stored/."""

import shutil

import pytest
from launching import ROOT

from ascwfbp.profiler.operators.trained import SHIPPED, Trained
from ascwfbp.profiler.operators.training.samples import Gathered
from ascwfbp.solver import Network, Schedule, Workload
from ascwfbp.solver.layout import Plan
from experiments.__main__ import main

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (Workload, STORED / "workload-1.json"),
        (Network, STORED / "network-1.json"),
        (Schedule, STORED / "schedule-1.json"),
        (Schedule, STORED / "schedule-2.json"),
        (Plan, STORED / "layout-1.json"),
        (Gathered, STORED / "region-times-1.json"),
        (Trained, SHIPPED),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_it_loads_and_is_written_back_the_same(kind, path):
    assert kind.load(path).to_json() == path.read_text()


def test_a_folder_of_results_gives_its_figures(tmp_path):
    folder = shutil.copytree(STORED / "results-2", tmp_path / "results")
    assert main(["report", "--output", str(folder)]) == 0
    assert "| 692 | 667 |" in (folder / "paper.md").read_text()
