"""Whole jobs, as a user launches them."""

import itertools
import json
import re
import sys

import pytest
from launching import RANKS, ROOT, again, command, run, under

EXAMPLE = ROOT / "examples" / "train.py"


@pytest.mark.parametrize("setting", [again("torchrun"), under("horovod-gloo")])
def test_the_example_learns_and_prints_its_plan_once(tmp_path, setting):
    outcome = run(command(*setting, 2, EXAMPLE, "--steps", 20, cold=True), tmp_path)
    assert outcome.status == 0, outcome.output
    losses = [float(value) for value in re.findall(r"loss (\S+)", outcome.output)]
    assert losses[-1] < losses[0] / 2
    for line in ("2 ranks on lo over gloo", "from step 9, optimal schedule", "predicted step"):
        assert outcome.output.count(line) == 1, outcome.output


@pytest.mark.parametrize("setting", [under("torchrun", "gloo"), again("mpirun", "mpi")])
def test_a_pinned_schedule_gives_the_same_bits_on_every_run(tmp_path, setting):
    launcher, transport = setting
    digests = []
    for _ in range(2):
        outcome = run(command(launcher, 3, RANKS / "fingerprint.py", transport), tmp_path)
        assert outcome.status == 0, outcome.output
        digests += [path.read_text() for path in tmp_path.glob("digest.*")]
    assert len(digests) == 6 and len(set(digests)) == 1


def test_ranks_that_cannot_find_each_other_do_not_train_alone(tmp_path):
    outcome = run([sys.executable, str(EXAMPLE)], tmp_path, SLURM_STEP_NUM_TASKS="4")
    assert outcome.status == 1
    assert "The launcher started several ranks (SLURM_STEP_NUM_TASKS=4)" in outcome.output


@pytest.mark.horovod
@pytest.mark.parametrize("overlap", ["", "1"], ids=["plain", "overlap"])
@pytest.mark.slow
def test_elastic_horovod_loses_and_gains_a_worker(tmp_path, overlap):
    hosts, discover = tmp_path / "hosts.txt", tmp_path / "discover.sh"
    hosts.write_text("localhost:2\n127.0.0.1:1\n")
    discover.write_text(f"#!/bin/sh\ncat '{hosts}'\n")
    discover.chmod(0o755)
    launcher = [
        "horovodrun",
        "-np",
        "3",
        "--min-np",
        "2",
        "--max-np",
        "3",
        "--network-interface",
        "lo",
    ]
    script = [sys.executable, str(RANKS / "elastic.py"), str(hosts)]
    outcome = run(
        [*launcher, "--host-discovery-script", str(discover), *script],
        tmp_path,
        200,
        OVERLAP=overlap,
    )
    done = [json.loads(path.read_text()) for path in tmp_path.glob("done.*")]
    assert len(done) == 3, outcome.output[-8000:]
    phases = [phase for phase, _ in itertools.groupby(zip(*done[0], strict=True))]
    stages = (True,) if overlap else (False, True)  # The overlapping job's schedule is pinned.
    assert phases == [(size, planned) for size in (3, 2, 3) for planned in stages]
