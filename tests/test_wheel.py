"""The built package works away from the checkout."""

import shutil
import sys
import zipfile

import pytest
from launching import ROOT, command, run


@pytest.mark.slow
def test_a_wheel_installs_one_name_and_trains_the_example(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "*.so", "build", "results")
    )
    built = run([sys.executable, "-m", "pip", "wheel", "--no-deps", str(source)], tmp_path, 200)
    assert built.status == 0, built.output
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["ascwfbp"]
    assert len(list(site.glob("ascwfbp/wire/_kernels*.so"))) == 1

    script = tmp_path / "train.py"
    where = "import ascwfbp.solver.search as s, ascwfbp.profiler.formats as f; print(s, f)\n"
    script.write_text((source / "examples" / "train.py").read_text() + where)
    outcome = run(
        command("torchrun", 2, script, "--steps", 10, cold=True), tmp_path, PYTHONPATH=str(site)
    )
    assert outcome.status == 0 and "optimal schedule" in outcome.output, outcome.output
    assert outcome.output.count(str(site)) == 4
