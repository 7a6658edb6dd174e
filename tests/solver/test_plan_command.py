"""`ascwfbp plan` and the table of layers that it reads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ascwfbp.cli import main
from ascwfbp.profiler.formats import read_layers, table
from ascwfbp.solver import Gradient, Schedule, Workload

ROOT = Path(__file__).parents[2]
NETWORK = ["--latency", "1e-3", "--per-byte", "1e-9"]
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
        ("name,bytes,backward_ms,forward_s\na,1,1,1", "did you mean forward_ms"),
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
        (b"PK\x03\x04", "save it as CSV"),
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
    monkeypatch.setattr(table, limit, 2)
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
    assert "80 more groups" in out and len(out.splitlines()) < 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lanes", "0"], "lanes must be"),
        (["--latency", "nan"], "latency"),
        (["--strategy", "best"], "choose from optimal"),
        (["--output", "layers.csv"], "overwrite the input"),
        (["--output", "missing/plan.json"], "missing/plan.json"),
    ],
)
def test_bad_options_are_one_line(write, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", write(PLAIN), *NETWORK, *options]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


def test_plans_the_example_without_heavy_imports():
    script = (
        "import sys; from ascwfbp.cli import main; status = main(sys.argv[1:]);"
        "sys.exit(status or sorted({'torch', 'pandas', 'scipy'} & set(sys.modules)) or 0)"
    )
    command = [sys.executable, "-c", script, "plan", "examples/layers.csv", *NETWORK]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    assert "11 tensors" in result.stdout
