"""`ascwfbp plan` and the table of layers that it reads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ascwfbp.commands.cli import main
from ascwfbp.commands.units import parse_bandwidth, parse_seconds
from ascwfbp.profiler.formats import read_layers, read_network, text
from ascwfbp.solver import STRATEGIES, Gradient, Schedule, Workload, cycle_lower_bound, simulate

ROOT = Path(__file__).parents[2]
NETWORK = ["--latency", "1e-3", "--per-byte", "1e-9"]
EXAMPLE = [f"{ROOT}/examples/layers.csv", "--network", f"{ROOT}/examples/all_reduce_perf.txt"]
HEADER = "name,bytes,backward_ms\n"
PLAIN = "name,bytes,backward_ms,forward_ms\na,2000000,1.5,1\nrelu,0,2,0.5\nb,1000000,0.5,0.5\n"
EXPECTED = Workload(
    (Gradient("b", 1_000_000, 0.0025, 0.0015), Gradient("a", 2_000_000, 0.006, 0.0)), 0.002, 0.004
)


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "layers.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


GERMAN = PLAIN.replace(",", ";").replace(".", ",")
SAVED = {
    "plain": PLAIN,
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": PLAIN.replace("\n", "\r"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": "sep=;\n" + GERMAN,
    "grouped with points": GERMAN.replace("000000", ".000.000"),
    "grouped with commas": PLAIN.replace("2000000", '"2,000,000"'),
    "exponents": PLAIN.replace("2000000", "2.0E+06"),
    "header spelling": PLAIN.replace("name", " NAME").replace("backward_ms", "Backward (ms)"),
    "other units": "Layer,Size (MB),bwd_us,Forward time (s)\n"
    "a,2,1500,0.001\nrelu,0,2000,0.0005\nb,1,500,0.0005\n",
    "titles and gaps": "My model, v2\n\n" + PLAIN.replace("\n", "\n,,,\n\n") + "# the end",
    "padding": PLAIN.replace(",", " , ").replace("\n", ",,\n"),
    "repeated header": PLAIN.replace("relu", PLAIN.splitlines()[0] + "\nrelu"),
    "other columns": ",forward_ms,backward_ms,kind,bytes,name\n"
    "0,1,1.5,conv,2000000,a\n1,.5,2,,0,\n2,.5,.5,fc,1000000,b",
}


@pytest.mark.parametrize("form", SAVED)
def test_reads_files_as_people_save_them(write, form):
    assert read_layers(write(SAVED[form])) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("a,1,1\n", "no header"),
        ("title\nname,bytes,time\na,1,1", "line 2: the header has no column backward_ms"),
        ("name,bytes,bytes,backward_ms\na,1,1,1", "two columns are named bytes"),
        ("name,bytes,backward_ms,forward\na,1,1,1", "did you mean forward_ms"),
        (HEADER + "a,1,1\n\nb,-1,1", "line 4: bytes is '-1'"),
        (HEADER + "a,1.5,1", "line 2: bytes is '1.5': expected a whole number"),
        (HEADER + "a,1.024,1", "line 2: bytes is '1.024': expected a whole number"),
        (HEADER + "a,1,nan", "backward_ms is 'nan'"),
        (HEADER + "a,1,1e999", "backward_ms is '1e999'"),
        (HEADER + "a,1", "line 2: backward_ms is empty"),
        (HEADER + "a,1,1,5", "line 2: more cells"),
        (HEADER + '"a,1,1\nb,1,1', "line 2: not valid CSV"),
        (HEADER + ",1,1", "line 2: a layer with bytes needs a name"),
        (HEADER + "a,1,1\na,2,1", "line 3: 'a' is already on line 2"),
        (HEADER + "a,1,1\nb,2,1\nTotal,3,2", "line 4: 'Total' sums the other rows"),
        ("name;bytes;backward_ms\na;8;1,234", "line 2: .* could be 1234 or 1.234"),
        ("name;bytes;backward_ms\na;8;1,5\nb;8;2,5\nc;8;0.5", "line 4: .* mark is a comma"),
        (HEADER.encode() + b"caf\xe9,1,1", "line 2: not UTF-8"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00b\xee\x9dh", "save it as CSV"),
        (b"\x1f\x8b\x08\x00", "unpack it"),
    ],
)
def test_errors_name_the_file_line_and_cause(write, content, message):
    with pytest.raises(ValueError, match=f"layers.csv: .*{message}"):
        read_layers(write(content))


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_ROWS", "2 rows"), ("MAX_LINES", "2 lines"), ("MAX_FILE_BYTES", "larger than")],
)
def test_limits(write, monkeypatch, limit, message):
    monkeypatch.setattr(text, limit, 2)
    with pytest.raises(ValueError, match=message):
        read_layers(write(PLAIN))


def test_json_and_saved_schedule(write, tmp_path, capsys):
    saved = tmp_path / "schedule.json"
    assert main(["plan", write(PLAIN), *NETWORK, "--json", "--output", str(saved)]) == 0
    report = json.loads(capsys.readouterr().out)
    # b has arrived by the time that a is ready, at 6 ms, and a takes 1 + 2 ms.
    assert report["step_seconds"] == report["lower_bound_seconds"] == pytest.approx(0.009)
    assert [(g["tensors"], g["lane"]) for g in report["groups"]] == [(["b"], 0), (["a"], 0)]
    assert Schedule.load(saved).tensor_bytes == {"b": 1_000_000, "a": 2_000_000}


def test_layers_without_gradients_take_their_compute_time(write, capsys):
    assert main(["plan", write(HEADER + "relu,0,3"), *NETWORK]) == 0
    assert "predicted step  3.000 ms" in capsys.readouterr().out


def test_table_is_short_and_harmless(write, capsys):
    rows = "".join(f'"\x1b[2J\n{index}",1000,1\n' for index in range(100))
    assert main(["plan", write(HEADER + rows), *NETWORK, "--strategy", "wfbp"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and r"\x1b[2J\n99" in out
    assert "80 more groups" in out and len(out.splitlines()) < 45


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lanes", "0"], "lanes must be"),
        (["--latency", "nan"], "latency"),
        (["--strategy", "best"], "choose from optimal"),
        (["--output", "layers.csv"], "overwrite the input"),
        (["--output", "missing/plan.json"], "missing/plan.json"),
        (["--plot", "plan.bmp"], "must end in .png"),
        (["--plot", "a.png", "--output", "a.png"], "would overwrite --output"),
        (["--latency", "1 fortnight"], "as in 1.4ms"),
        (["--bandwidth", "10G"], "as in 10Gbit"),
        (["--bandwidth", "10GB"], "as in 10Gbit"),
        (["--network", "layers.csv"], "not both"),
        (["--overlap", "--strategy", "wfbp"], "leave out --strategy"),
        (["--run", "2"], "give --network"),
        (["--ranks", "0"], "--ranks must be"),
        (["--measured-ranks", "1"], "--measured-ranks must be a whole number from 2"),
        (["--ranks", "8"], "add --measured-ranks"),
        (["--batch-size", "64"], "add --measured-batch-size"),
        (["--batch-size", "0x"], "--batch-size must be"),
    ],
)
def test_bad_options_are_one_line(write, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", write(PLAIN), *NETWORK, *options]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


def test_plans_the_example_without_heavy_imports():
    script = (
        "import sys; from ascwfbp.commands.cli import main;"
        "status = main(['show', sys.argv[-1]]) or main(sys.argv[1:]);"
        "heavy = {'torch', 'pandas', 'scipy', 'matplotlib'};"
        "sys.exit(status or sorted(heavy & set(sys.modules)) or 0)"
    )
    command = [sys.executable, "-c", script, "plan", *EXAMPLE]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    assert "11 tensors" in result.stdout


@pytest.fixture
def plan(capsys):
    def plan(*options):
        assert main(["plan", *options, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return plan


def test_options_take_units():
    for typed in ("0.0014", "1.4e-3s", "1.4ms", "1400 us", "1400\u00b5s", "1.4e6ns/B"):
        assert parse_seconds(typed, "") == pytest.approx(0.0014)
    for typed in ("10Gbit", "10gbit/s", "10 Gbps", "10Gb/s", "10GbE", "1.25GB/s", "1e4Mbit"):
        assert parse_bandwidth(typed, "") == 1.25e9
    assert parse_bandwidth("1GiB/s", "") == 2**30


def test_each_row_of_the_comparison_is_that_strategys_own_plan(plan):
    rows = {row["strategy"]: row["step_seconds"] for row in plan(*EXAMPLE)["strategies"]}
    for name in STRATEGIES:
        assert rows[name] == plan(*EXAMPLE, "--strategy", name)["step_seconds"]
    assert rows["optimal"] <= rows["ddp cap list"] <= rows["ddp cap 1"] < rows["ddp default"]


@pytest.mark.parametrize(
    ("options", "milliseconds", "work"),
    [
        ([], 10 + 1 + 8, None),
        (["--ranks", "2"], 10 + 1 + 8, None),
        (["--ranks", "4"], 10 + 3 * 1 + 1.5 * 8, 2),
        (["--ranks", "1"], 10, 0.5),
        (["--bandwidth", "16Gbit"], 10 + 1 + 4, 1),
        (["--bandwidth", "1Gbit", "--ranks", "4"], 10 + 3 * 1 + 1.5 * 64, 2),
        (["--batch-size", "3x"], 30 + 1 + 8, 3),
        (["--batch-size", "16", "--measured-batch-size", "32"], 5 + 1 + 8, 0.5),
    ],
)
def test_what_ifs_are_marked_as_extrapolated(
    write, tmp_path, plan, capsys, options, milliseconds, work
):
    times = tmp_path / "times.csv"
    times.write_text("bytes,ms,ranks\n1000,1.001,2\n1000000,2,2\n10000000,11,2\n")
    job = [write(HEADER + "a,8000000,10"), "--network", str(times), *options]
    report = plan(*job)
    assert report["step_seconds"] == pytest.approx(milliseconds / 1000)
    assert main(["plan", *job]) == 0
    assert report["extrapolated"] == ("extrapolated" in capsys.readouterr().out) == bool(work)
    if work:
        assert report["what_if"]["throughput_ratio"] == pytest.approx(work * 19 / milliseconds)


def test_overlap_hides_the_last_layers_transfer_behind_the_next_forward(write, tmp_path, plan):
    layers = write(HEADER[:-1] + ",forward_ms\nstem,1000,1,20\nhead,16000000,1,1\n")
    saved, picture = tmp_path / "plan.json", tmp_path / "plan.png"
    report = plan(layers, *EXAMPLE[1:], "--overlap", "--output", str(saved), "--plot", str(picture))
    job = read_layers(layers), read_network(EXAMPLE[2])
    assert report["step_seconds"] == simulate(Schedule.load(saved), *job).step_seconds
    assert report["lower_bound_seconds"] == pytest.approx(cycle_lower_bound(*job))
    overlap, optimal = report["strategies"][:2]
    assert (overlap["strategy"], optimal["strategy"]) == ("overlap", "optimal")
    assert report["overlaps"] and overlap["step_seconds"] < 0.025 < 0.04 < optimal["step_seconds"]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_sharded_plan_lists_its_gathers(capsys):
    assert main(["plan", *EXAMPLE, "--shard"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("shard: 11 tensors") and "all-gathers follow" in out


def test_a_network_from_a_latency_and_a_bandwidth(write, plan):
    job = [write(HEADER + "a,8000000,10"), "--latency", "1ms", "--bandwidth", "8Gbit"]
    assert plan(*job)["step_seconds"] == pytest.approx(0.019)
    assert plan(*job, "--ranks", "4")["step_seconds"] == pytest.approx(0.023)


def test_groups_beyond_the_measured_sizes_are_noted(write, plan):
    assert not plan(*EXAMPLE)["notes"]
    assert "extrapolated" in plan(write(HEADER + "a,1e9,1"), *EXAMPLE[1:])["notes"][0]


def test_the_plot_shows_each_strategys_step(tmp_path, plan):
    import matplotlib.image

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        report = plan(*EXAMPLE, "--ranks", "8", "--plot", str(tmp_path / "plan.svg"))
    drawn = (tmp_path / "plan.svg").read_text()
    assert "Extrapolated: 8 ranks instead of 4" in drawn
    for row in report["strategies"]:
        assert f">{row['strategy']}<" in drawn and f" {row['step_seconds'] * 1000:.2f}<" in drawn
    plan(*EXAMPLE, "--plot", str(tmp_path / "plan.PNG"))
    assert matplotlib.image.imread(tmp_path / "plan.PNG").shape[1] == 1100
    assert len(list(tmp_path.iterdir())) == 2


def test_a_script_that_clips_overlaps_in_halves(tmp_path):
    layers = [Gradient(str(n), 10**6, 0.04 + 0.01 * n, 0.04 - 0.005 * n) for n in range(1, 9)]
    Workload(layers, 0.04, 0.08).save(tmp_path / "layers.json")
    plan = ["plan", str(tmp_path / "layers.json"), "--latency", "0.1ms", "--per-byte", "20ns"]
    for clips in (False, True):
        options = ["--overlap", "--output", str(tmp_path / "plan.json"), *["--clip"] * clips]
        assert main([*plan, *options]) == 0
        found = Schedule.load(tmp_path / "plan.json")
        assert found.overlaps and bool(found.halved) == clips
