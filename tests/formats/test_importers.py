"""Each importer on samples whose values are known, clean and as people have them."""

import json

import pytest
from format_samples import GRAPH, POINTS, imb, in_seconds, nccl, node, osu, table

from ascwfbp.cli import main
from ascwfbp.profiler.formats import read_layers, read_network, text
from ascwfbp.profiler.formats.files import read_file
from ascwfbp.solver import Gradient, Network, Workload, solve

EXPECTED = in_seconds(POINTS)
SLOWER = [(size, 3 * time) for size, time in POINTS]
SAVED = Workload(tuple(Gradient(name, 4, 1) for name in "abcd"), 0, 1)
DEBUG = "gpu-1:41:87 [0] NCCL INFO Launch mode Parallel"


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


NETWORKS = {
    "nccl": (nccl(), 4),
    "nccl without a root": (nccl(middle="sum"), 4),
    "nccl without a list of ranks": (nccl(ranks=8, listed=False), 8),
    "nccl with a shortened list": (nccl(ranks=8).replace("Rank  7", "..."), 8),
    "nccl on too many ranks to work out": (nccl(ranks=512, listed=False), None),
    "nccl with debug inside rows": (nccl().replace("-1 ", f"-1{DEBUG}\n{DEBUG}\n"), 4),
    "old nccl with debug inside rows": (nccl(middle="sum").replace("sum ", f"sum{DEBUG}\n"), 4),
    "nccl beside an all-gather": (nccl(SLOWER, middle="none -1") + nccl(), 4),
    "osu": (osu(), None),
    "osu -f": (osu(full=True), None),
    "osu on GPUs": (osu().replace("MPI", "MPI-CUDA"), None),
    "osu among others": (
        f"mpirun -np 2 osu_bcast\n{osu(SLOWER, 'Broadcast Latency')}"
        f"mpirun -N 2 -np 6 ./osu_allreduce\n{osu()}{osu(SLOWER, 'Allgather Latency')}",
        6,
    ),
    "osu under srun -N": ("srun -N 2 --ntasks-per-node=4 osu_allreduce\n" + osu(), None),
    "osu under Intel MPI": ("".join(f"[0] MPI startup(): {r} 77 h\n" for r in range(3)) + osu(), 3),
    "osu, then the shell": (osu() + "3 more processes have sent help\nElapsed: 12\nexit 0\n", None),
    "imb among others": (imb(SLOWER, 2, "Reduce") + imb() + imb(SLOWER, 8, "Bcast"), 4),
    "osu after a line of JSON": ('{"pods": 2}\n' + osu(), None),
    "csv in a Markdown fence": (f"```csv\n{table()}```\n", None),
    "a Markdown table": (
        "| Bytes | Time (us) |\n|---|--:|\n" + "".join(f"| {s} | {t} |\n" for s, t in POINTS),
        None,
    ),
    "csv": (table(), None),
    "csv in German": (table().replace(",", ";").replace(".", ","), None),
    "csv in other units": (
        "Latency (ms),Message size (KiB),GPUs\n"
        + "".join(f"{time / 1000},{size / 1024},2\n" for size, time in POINTS),
        2,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_reads_the_times_and_the_ranks(write, name):
    content, ranks = NETWORKS[name]
    found = read_file(write(content)).value
    assert (found.points, found.ranks) == (EXPECTED, ranks)


@pytest.mark.parametrize(
    "content",
    [
        nccl() + nccl(SLOWER),
        nccl([*POINTS, *SLOWER]),
        osu() + osu(SLOWER).partition("\n")[2],
        imb(ranks=2) + imb(SLOWER, 4),
        table() + table(SLOWER),
        "bytes,us,ranks\n" + "".join(f"{s},{t},2\n{s},{3 * t},4\n" for s, t in POINTS),
    ],
    ids=["two logs", "one header", "one title", "imb", "joined tables", "ranks column"],
)
def test_several_runs_need_a_choice(write, content):
    path = write(content)
    with pytest.raises(ValueError, match=r"2 runs: choose one with --run N\n  --run 1: line \d"):
        read_file(path)
    assert [read_file(path, run).value.points for run in (1, 2)] == [EXPECTED, in_seconds(SLOWER)]
    with pytest.raises(ValueError, match="no run 3: the file holds runs 1 to 2"):
        read_file(path, 3)


REFUSED = [
    (nccl(middle="", traffic=0.75), "line 8: not an all-reduce .* all-gather"),
    (nccl(middle="none -1", traffic=0.75), "not an all-reduce"),
    (nccl(traffic=0.75), "not an all-reduce .* busbw"),
    (nccl(traffic=0.75, listed=False), "not an all-reduce .* busbw"),
    (nccl(traffic=1), "not an all-reduce .* busbw"),
    (nccl(ranks=2, middle="sum 0"), "not an all-reduce .* root"),
    ("# Collective test starting: sendrecv_perf\n" + nccl(ranks=2), "but nccl-tests sendrecv"),
    (osu(name="Non-blocking Allreduce Latency"), "line 2: not an all-reduce"),
    (imb(name="Allgather"), "line 5: not an all-reduce"),
    (osu().partition("\n")[2], "line 1: every OSU collective has this header"),
    (nccl().partition("1100.75")[0] + "110", "line 12: the row is cut short"),
    (nccl().partition("      8 ")[0], "line 8: no rows"),
    (nccl().replace("61.50", "-61.50"), "line 11: time is '-61.50'"),
    (nccl().replace("61.50", "nan"), "line 11: time is 'nan'"),
    (nccl().replace("4096 ", "4O96 "), "line 11: size is '4o96'"),
    (osu()[:-2], "line 6: the file ends in the middle of a number"),
    (osu().replace("61.50", "slow"), "line 4: time is 'slow'"),
    (osu().replace("61.50", "61.50 7"), "line 4: more values than the 2 columns"),
    (osu().replace("61.50", "0.00"), "line 4: 4096 bytes cannot take no time"),
    (imb().replace("t_avg", "t_mid"), "line 5: the header has no column t_avg"),
    ("bytes,time\n8,1", "line 1: .* no column seconds, and 'time' has no known unit"),
    ("bytes,time_ms,time_us\n8,1,1000", "line 1: both time_ms and time_us could be seconds"),
    ("bytes,ms,via\n8,1,gloo\n8,2,nccl", "line 3: 8 bytes are also on line 2"),
    ("bytes,ms,ranks\n8,1,0", "line 2: ranks is 0"),
    (GRAPH[:60], "line 1: .* cut short: it has no .*parameter_size"),
    (GRAPH.partition("\t")[0], "line 1: node10 is in no edge"),
    (GRAPH + "\n\tnode10 -- node2", "line 5: node3 -- node10 is in or after a cycle"),
    (GRAPH + "\n\tnode10 -- node11", "line 8: no line describes node11"),
    (GRAPH + "\n" + GRAPH, "line 8: node10 is already on line 1"),
    (GRAPH.replace("=4.000", "=-4.000"), "line 4: backward_compute_time is '-4.000'"),
    ('{"kind": "network", "version": 1, "alo', "truncated or invalid .* line 1"),
    ('{"traceEvents": []}', '"kind" is not "workload"'),
    ('{\n"ki', "line 2: the JSON is truncated"),
    ("// saved\n" + SAVED.to_json(), "line 2: JSON has to start the file"),
    (osu() * 1001, "line 6002: more than 1,000 tables"),
    ("Dear all,\nthe cluster is down.\n", "no header .* and no table of nccl-tests"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[why for _, why in REFUSED])
def test_refusals_name_the_file_line_and_cause(write, content, message):
    with pytest.raises(ValueError, match=f"input: .*{message}"):
        read_file(write(content))


def test_a_log_that_stops_between_rows_says_so(write, capsys):
    assert main(["show", write(nccl().partition("    67108864 ")[0]), "--json"]) == 0
    out, err = capsys.readouterr()
    assert len(json.loads(out)["points"]) == 3
    assert "input: line 12: the log is cut short, at 1048576 bytes of the 67108864" in err


def test_a_graph_follows_its_edges_and_leaves_out_the_input(write):
    gradients = (
        Gradient("node10.Linear", 4000, 0.0055, 0.0025),
        Gradient("node2.Conv2d", 1000, 0.00975),
    )
    assert read_layers(write(GRAPH)) == Workload(gradients, 0.0035, 0.00625)
    against_numbers = node(1, "A", 1, 1, 4) + node(2, "B", 1, 1, 4) + "\tnode2 -- node1"
    assert [g.name for g in read_layers(write(against_numbers)).gradients] == ["node1.A", "node2.B"]


def test_files_in_each_others_place_are_refused(write):
    with pytest.raises(ValueError, match=r"holds a network \(OSU\), not a workload"):
        read_layers(write(osu()))
    with pytest.raises(ValueError, match="these are sizes and times"):
        read_layers(write(table()))
    with pytest.raises(ValueError, match=r"holds a workload \(PipeDream\), not a network"):
        read_network(write(GRAPH))


@pytest.mark.parametrize("content", [nccl(), GRAPH, table(), SAVED.to_json()], ids=len)
def test_too_many_rows_are_refused(write, monkeypatch, content):
    monkeypatch.setattr(text, "MAX_ROWS", 3)
    with pytest.raises(ValueError, match=r"more than 3 (rows|tensors)"):
        read_file(write(content))


def test_linear_times_give_the_linear_model_inside_and_outside_their_range(write):
    points = [(size, 500 + size / 1000) for size in (10**6, 4 * 10**6, 16 * 10**6)]
    found, model = (
        read_network(write(table(points)), contention=1.5),
        Network.linear(5e-4, 1e-9, 1.5),
    )
    assert found.latency_seconds == pytest.approx(5e-4)
    for size in (0, 1000, 3 * 10**6, 10**9):
        assert found.alone(size) == pytest.approx(model.alone(size))
        assert found.link(size) == pytest.approx(model.link(size))


def test_a_curve_passes_over_empty_messages_and_outliers(write):
    points = [(0, 0.1), (8, 90), (64, 40), (10**4, 900), (10**5, 140)]
    repeats = [(10**6, 1040), (10**6, 1030), (10**6, 9000)]
    network = read_network(write(table(points + repeats)))
    assert [network.alone(size) for size in (8, 10**4, 10**6)] == pytest.approx(
        [4e-5, 14e-5, 104e-5]
    )


@pytest.mark.parametrize("points", [[(8, 27.0), (16, 28.0)], [(10**9, 9000.0)]])
def test_times_that_show_no_bandwidth_make_no_network(write, points):
    with pytest.raises(ValueError, match=r"input: line 6: .* cannot tell bandwidth from latency"):
        read_network(write(imb(points)))


def test_show_describes_each_kind_of_file(write, capsys):
    def shown(content):
        assert main(["show", write(content), "--json"]) == main(["show", write(content)]) == 0
        fields, end = json.JSONDecoder().raw_decode(out := capsys.readouterr().out)
        assert out[end:].split()[0] == fields["kind"] and "\x1b" not in out
        return fields

    fields = shown(osu())
    assert (fields["points"], fields["ranks"]) == ([list(point) for point in EXPECTED], None)
    fields = shown(GRAPH)
    names = "tensors", "gradient_bytes", "forward_seconds", "backward_seconds"
    assert [fields[name] for name in names] == [2, 5000, 0.0035, 0.00625]
    workload, network = Workload((Gradient("\x1b[2J", 8, 1),), 0, 1), Network.linear(1, 0, 2)
    assert shown(workload.to_json().encode("utf-16"))["tensors"] == 1
    assert shown(network.to_json())["points"] == [[0, 1], [2**30, 1]]
    assert shown(solve(workload, network).to_json())["step_seconds"] == 2
