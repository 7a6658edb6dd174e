"""The experiments from launch to table, on real ranks."""

import json
import os
import sys
import textwrap

import launching
import pandas as pd
import pytest

from ascwfbp.commands.processes import CommandError
from ascwfbp.commands.testbed.command import unshare_command
from ascwfbp.solver import Workload
from experiments import bench

pytestmark = pytest.mark.horovod


@pytest.fixture(autouse=True)
def namespaces():
    try:
        return unshare_command()
    except CommandError as error:
        pytest.skip(str(error))


@pytest.mark.slow
def test_a_short_bench_on_the_testbed(tmp_path, capsys):
    peers = ["horovod-gloo", "best-ddp", "ours-buckets"]
    options = ["--models=cnn", "--rates=1gbit", "--rounds=2", "--steps=1", "--ddp-bucket-mib=2"]
    assert bench.main([*options, "--peers", *peers, f"--output={tmp_path}"]) == 0

    assert "| CNN (real) | 1 Gb/s | 2 | 3 | 5 |" in capsys.readouterr().out  # The losses.
    (run,) = json.loads((tmp_path / "environment.json").read_text())["runs"]
    assert (run["options"]["peers"], list(run["hosts"])) == (peers, ["host0", "host1"])
    rows = pd.read_csv(tmp_path / "trials.csv")
    assert list(rows["peer"]) == [*peers, *peers[1:], peers[0]]
    assert list(rows["setup_seconds"].notna()) == [True] * 3 + [False] * 3  # The jobs were kept.
    workload = Workload.load(tmp_path / "workloads" / "cnn-2.json")
    assert set(rows["state_bytes"]) == {workload.bytes}  # SGD's momentum.
    first, last = workload.gradients[0], workload.gradients[-1]
    assert last.name == "network.0.0.weight"
    assert last.needed_seconds < first.needed_seconds < first.ready_seconds < last.ready_seconds
    assert {plot.name for plot in tmp_path.glob("*.png")} == {"bench.png", "bench-losses.png"}


@pytest.mark.slow
def test_all_peers_find_the_same_losses_on_a_tied_decoder_that_clips(tmp_path, capsys):
    options = ["--models=tied", "--rates=half", "--rounds=1", "--steps=1", "--ddp-bucket-mib=2"]
    peers = ["--peers", "horovod-gloo", "best-ddp", "ours-overlap"]
    assert bench.main([*options, *peers, f"--output={tmp_path}"]) == 0
    assert "| yes |" in capsys.readouterr().out
    workload = Workload.load(tmp_path / "workloads" / "tied-2.json")
    (rate,) = set(pd.read_csv(tmp_path / "trials.csv")["bits_per_second"])
    assert 8 * workload.bytes / rate == pytest.approx(workload.compute_seconds / 2, rel=0.06)


def test_a_hostfile_over_real_ssh(tmp_path, namespaces):
    """Host 0 is the head node. The others run sshd, and cannot see the head's files."""
    if "--user" in namespaces or not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs root and sshd (on Debian, openssh-server)")
    docker = launching.ROOT / "docker"
    assert launching.run([docker / "keys.sh", "keys"], tmp_path).status == 0
    (tmp_path / "head").mkdir()
    (tmp_path / "hosts").write_text("host1 slots=1\nhost2 slots=1\n")
    script = """
        host=$(uname -n)
        if [ $host != host0 ]; then
            mount -n -t tmpfs tmpfs head
            env -i PATH="$PATH" "$1/node.sh" keys $host &
            until [ -e finished ]; do sleep 0.2; done
            kill $!
        else
            env -i PATH="$PATH" TMPDIR="$PWD/head" "$1/head.sh" keys hosts bench --rates 1gbit \\
                --models tensors500 --peers horovod-gloo ddp --rounds 1 --steps 1 \\
                --output head/results
            echo $? > finished
        fi
    """
    (tmp_path / "host.sh").write_text(textwrap.dedent(script))
    testbed = [sys.executable, "-m", "ascwfbp", "testbed", "--hosts", "3", "--"]
    outcome = launching.run([*testbed, "sh", "host.sh", docker], tmp_path, seconds=240)

    assert outcome.status == 0, outcome.output[-6000:]
    assert (tmp_path / "finished").read_text() == "0\n", outcome.output[-6000:]
    assert "Measured on a cluster" in outcome.output
    record = json.loads((tmp_path / "head/results/environment.json").read_text())
    assert list(record["runs"][0]["hosts"]) == ["host1", "host2"]
    rows = pd.read_csv(tmp_path / "head/results/trials.csv")
    # Three steps of 0.01 on the mean of the gradients 1 and 2, for 500 tensors of 16.
    assert list(rows["weight_sum"]) == pytest.approx([-3 * 0.01 * 1.5 * 500 * 16] * 2, rel=1e-4)
