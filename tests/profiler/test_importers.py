"""Each importer on samples whose values are known, clean and as people have them."""

import json
import re

import pytest
from format_samples import GRAPH, POINTS, imb, in_seconds, nccl, nccl_json, node, osu, table

from ascwfbp.commands.cli import main
from ascwfbp.profiler.formats import read_layers, read_network, text
from ascwfbp.profiler.formats.files import read_file
from ascwfbp.solver import Gradient, Network, Schedule, Workload, document, solve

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


def tagged(tag, between=""):
    """A launcher tags each piece that is flushed, and nccl-tests flush three times in a row."""
    content = "".join(tag + line for line in nccl().splitlines(keepends=True))
    return re.sub(r"(sum -1|\d  0)(?= )", lambda end: end[0] + between + tag, content)


def split(groups, ranks):
    devices = (f"# Rank {r} Group {r % groups} Pid 7 on host\n" for r in range(groups * ranks))
    return "".join(devices) + nccl(ranks=ranks, listed=False)


def multi(content):
    content = content.replace("Allreduce", "Multi-Allreduce")
    return content.replace("#processes = 4", "( 3 groups of 4 processes each running at once )")


BLANK_REDOP = nccl(SLOWER, traffic=1).replace("sum", "   ")
NETWORKS = {
    "nccl with tags inside rows": (tagged("[1,0]<stdout>:"), 4),
    "nccl with timed tags inside rows": (tagged("Sun May  4 10:00:00 2031[0]<stdout>:"), 4),
    "nccl with labels inside rows": (tagged("[0] "), 4),
    "nccl with labelled debug inside rows": (tagged("[0] ", f"[2] {DEBUG}\n"), 4),
    "nccl with tagged debug inside rows": (tagged("[0]<stdout>:", f"[0]<stdout>:{DEBUG}\n"), 4),
    "nccl with other ranks inside rows": (tagged("[1,0]<stdout>:", "[1,2]<stderr>:no IB\n"), 4),
    "nccl after others' unended lines": (tagged("[1,0]<stdout>:", "[1,2]<stdout>:wait"), 4),
    "nccl with a tag inside a number": (
        tagged("[0]<stdout>:").replace("61.", "6[0]<stdout>:1."),
        4,
    ),
    "nccl in groups of 2": (split(8, 2), 2),
    "nccl in groups of 512": (split(2, 512), 512),
    "nccl beside a blank redop": (BLANK_REDOP + nccl() + BLANK_REDOP, 4),
    "nccl beside a cut all-gather": (nccl() + nccl(middle="none -1").partition("1100.")[0], 4),
    "nccl -J": (nccl_json(), 4),
    "nccl -J with -g 8": (nccl_json(processes=64, gpus=8), 512),
    "nccl -J in groups": (nccl_json(processes=8, groups=4), 2),
    "imb -multi 0": (multi(imb()), 4),
    "imb -multi 1": (
        re.sub(r"(?m)^ +(?=\d)", " 0 ", multi(imb())).replace("#bytes", "Group #bytes"),
        4,
    ),
    "csv with empty optional columns": (table().replace("_us", "_us,ranks,run"), None),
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
        nccl_json([*POINTS, *SLOWER]),
        imb(ranks=2) + imb(SLOWER, 4),
        table() + table(SLOWER),
        "bytes,us,ranks\n" + "".join(f"{s},{t},2\n{s},{3 * t},4\n" for s, t in POINTS),
    ],
    ids=["two logs", "one header", "one title", "-J", "imb", "joined tables", "ranks column"],
)
def test_several_runs_need_a_choice(write, content):
    path = write(content)
    with pytest.raises(ValueError, match=r"2 runs: choose one with --run N\n  --run 1: line \d"):
        read_file(path)
    assert [read_file(path, run).value.points for run in (1, 2)] == [EXPECTED, in_seconds(SLOWER)]
    with pytest.raises(ValueError, match="no run 3: the file holds runs 1 to 2"):
        read_file(path, 3)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "echo", ["6 nodes", "6 48", "6", "6 48 288", "6 x 48", "1.5 seconds", "6 1.5", "1900000001"]
)
def test_what_a_script_prints_between_runs_is_no_row(write, echo, full):
    runs = (
        f"mpirun -np {ranks} osu_allreduce\n{echo}\n{osu(points, full=full)}"
        for ranks, points in ((2, POINTS), (6, SLOWER))
    )
    path = write("".join(runs) + f"{echo}\n")
    found = [read_file(path, run).value for run in (1, 2)]
    assert [(run.points, run.ranks) for run in found] == [(EXPECTED, 2), (in_seconds(SLOWER), 6)]
    with pytest.raises(ValueError, match="no run 3"):
        read_file(path, 3)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("printed", ["1879.0", "1879", "1.9e+03"])
def test_a_bandwidth_is_as_exact_as_it_is_printed(write, printed, listed):
    points = [*POINTS, (2**31, 2000.0)]
    content = nccl(points, 8, listed=listed)
    assert "1879.05" in content
    found = read_file(write(content.replace("1879.05", printed))).value
    assert (found.points, found.ranks) == (in_seconds(points), 8)


@pytest.mark.parametrize(
    "content",
    [
        nccl(ranks=1),
        nccl(ranks=1, listed=False),
        nccl_json(processes=1),
        split(4, 1),
        imb(ranks=1),
        Network.linear(1, 1, 1).to_json().replace("null", "1"),
    ],
    ids=len,
)
def test_one_rank_is_shown_and_never_planned_for(write, tmp_path, capsys, content):
    path, layers = write(content), tmp_path / "layers.json"
    SAVED.save(layers)
    assert read_file(path).value.ranks == 1
    for command in (["plan", str(layers)], ["layout", "a:b", "--devices", "2"]):
        assert main([*command, "--network", path]) == 2
        assert "input: these times are of 1 rank" in capsys.readouterr().err


def test_show_tells_the_kinds_of_a_schedule(write, capsys):
    slices = '"slices": [{"tensor": "%s", "start_byte": 0, "stop_byte": 16}], "lane": 0'
    first = f'{{{slices % "a"}, "collective": "reduce_scatter", "needed_at": "forward"}}'
    second = f'{{{slices % "b"}, "collective": "rows"}}'
    path = write(f'{{"kind": "schedule", "version": 3, "transfers": [{first}, {second}]}}')
    assert main(["show", path]) == 0
    kinds = "2 groups on 1 lane, overlapped, sharded, 1 as reduce_scatter, 1 as rows"
    assert kinds in capsys.readouterr().out


def test_an_empty_forward_column_is_as_none(write):
    without = read_layers(write("name,bytes,backward_ms\na,4,1\nb,8,2\n"))
    assert read_layers(write("name,bytes,forward_ms,backward_ms\na,4,,1\nb,8, ,2\n")) == without
    assert read_layers(write("name,bytes,backward_ms,fwd_us\na,4,1\nb,8,2,\n")) == without


REFUSED = [
    (BLANK_REDOP, "line 8: not an all-reduce .* no redop"),
    (nccl().replace("sum", "", 1), "line 10: the row is cut short"),
    (tagged("[0]<stdout>:").partition("1100.75")[0] + "[1]<stdout>:bye\n", "line 12: .* cut short"),
    (osu().replace("67200.50", "slow"), "line 6: time is 'slow'"),
    (osu().replace("67200.50", ""), "line 6: the row is cut short"),
    (nccl_json(program="sendrecv"), "not an all-reduce but nccl-tests sendrecv"),
    (nccl_json(program="my", redop=""), "not an all-reduce .* no redop"),
    (nccl_json(program="my", root="     0"), "not an all-reduce .* a root"),
    (nccl_json([]), "no results"),
    (f"```json\n{nccl_json()}\n```\n", "line 2: JSON has to start the file"),
    (nccl_json().replace('"time"', '"cpu_time"'), "size 8 has no out_of_place time"),
    (nccl_json().replace("61.5,", '"nan",'), "line 47: time is 'nan'"),
    (nccl_json().replace('"rank": 0', '"rank": []'), "a device's rank must be"),
    ("name,bytes,backward_ms,forward_ms\na,4,1,\nb,8,2,1\n", "line 2: forward_ms is empty"),
    ("name,bytes,backward_ms\na,4,\n", "line 2: backward_ms is empty"),
    ("bytes,ms" + ",x" * 999 + "\n8,1\n", "line 1: more than 1,000 columns"),
    ('{"a":' * 100_000, "nested too deeply"),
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


@pytest.mark.parametrize("content", [nccl(), nccl_json(), GRAPH, table(), SAVED.to_json()], ids=len)
def test_too_many_rows_are_refused(write, monkeypatch, content):
    monkeypatch.setattr(text, "MAX_ROWS", 3)
    monkeypatch.setattr(document, "MAX_ENTRIES", 3)
    with pytest.raises(ValueError, match=r"more than 3 (rows|tensors)"):
        read_file(write(content))


def test_a_schedule_has_the_limit_on_tensors(write):
    slices = ({"tensor": f"t{i}", "start_byte": 0, "stop_byte": 4} for i in range(100_001))
    path = write(
        json.dumps({"kind": "schedule", "version": 1, "transfers": [{"slices": [*slices]}]})
    )
    for read in (read_file, Schedule.load):
        with pytest.raises(ValueError, match="input: the schedule has more than 100,000 tensors"):
            read(path)


def test_a_curve_has_the_limit_on_rows(write):
    content = Network.linear(1, 1, 1).to_json().replace("[0, ", "[" + "0, " * 100_000)
    with pytest.raises(ValueError, match="bytes has 100,001 entries: the limit is 100,000"):
        read_file(write(content))


@pytest.mark.parametrize("start", ["{", '{"kind": "network", '])
def test_json_that_would_fill_the_memory_is_not_parsed(write, start):
    with pytest.raises(ValueError, match="input: the JSON has more than 2,000,000 values"):
        read_file(write(start + '"a": [' + "{}," * 10**6 + "0]}"))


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
