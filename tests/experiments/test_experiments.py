"""The driver: choosing, resuming and reporting. The simulator stands where ranks would."""

import contextlib
import json
import math
from dataclasses import asdict

import pandas as pd
import pytest

from ascwfbp.solver import Gradient, Workload
from experiments import __main__ as cli
from experiments import against, bench
from experiments.harness import links
from experiments.harness.cluster import Launch
from experiments.harness.driver import collect, write
from experiments.harness.environment import ROOT
from experiments.harness.launches import on_testbed, read_hostfile
from experiments.harness.rounds import interleave, rotated
from experiments.harness.trials import PEERS, Cell, Outcome, Settings, Trial, TrialError
from experiments.suites.optimizer import sweeps
from experiments.suites.optimizer.results import Results
from experiments.suites.optimizer.simulator import Simulator
from experiments.tables import report
from experiments.tables.comparison import comparisons

CHEAP = ["--simulate", "--models", "bert-base", "--peers", "ours-wfbp", "ours-mg"]
# One gradient that is ready when backward ends, and takes 50 ms on the wire of two hosts.
WORKLOAD = Workload((Gradient("w", round(0.05e9 / 8 / links.FRAMING), 0.03),), 0.01, 0.02, 0.02)


@pytest.fixture
def unplotted(monkeypatch):
    monkeypatch.setattr(report, "_save", lambda *_: None)


@pytest.fixture
def asked(monkeypatch, unplotted):
    """The trials that the simulator runs. An exception in `faults` takes that trial's place."""

    class Asked(list):
        def __init__(self):
            self.faults = {}

    trials, run = Asked(), Simulator.run

    def spy(self, cell, trial):
        if fault := trials.faults.pop(len(trials), None):
            raise fault
        trials.append((cell.link, trial.peer))
        return run(self, cell, trial)

    monkeypatch.setattr(Simulator, "run", spy)
    return trials


@pytest.mark.parametrize(
    ("link", "options"),
    [
        ("1gbit", []),
        ("1gbit+2ms", ["--delay=2ms"]),
        ("1gbit+2ms+250mbit", ["--flow-rate=250mbit", "--delay=2ms"]),
    ],
)
def test_a_links_conditions_reach_the_testbed(link, options):
    launch = on_testbed(Cell("resnet152", link, 4, 2, 10**9), "gloo")
    assert launch.command[5] == "2"
    assert launch.command[10:] == ["--ranks-per-host=2", *options, "--"]
    assert on_testbed(Cell("resnet152", link, 4, 4, 10**9), "gloo").command[10:] == [*options, "--"]


def test_under_a_cap_the_sweep_gives_ddp_more_connections():
    def measure(trial):
        return abs(trial.connections - 4) + abs(trial.bucket_mib - 2)

    start = Trial("resnet152", "best-ddp", 1, bucket_mib=2)
    assert [sweeps.tune_ddp(start, measure, slow).connections for slow in (False, True)] == [1, 4]


def test_rounds_rotate_the_peers():
    assert ["".join(rotated("abc", number)) for number in (1, 2, 4)] == ["abc", "bca", "abc"]


def test_each_figure_goes_to_its_name_in_whatever_order():
    turns = iter(range(6))
    figures = interleave("abc", lambda _: next(turns), 2, rotated)
    assert figures == {"a": [0, 5], "b": [1, 3], "c": [2, 4]}


def test_a_failed_launch_keeps_the_parts_before_it(tmp_path, capsys):
    def parts():
        yield "rows", [{"size": 4}]
        raise OSError("no testbed")

    assert collect(tmp_path / "new" / "saved.json", {"rows": []}, parts(), str) == 2
    assert json.loads((tmp_path / "new" / "saved.json").read_text()) == {"rows": [{"size": 4}]}
    assert capsys.readouterr() == ("{'rows': [{'size': 4}]}\n", "error: no testbed\n")


@pytest.mark.parametrize(("mib", "batched"), [(0.25, False), (2.0, True), (16.0, False)])
def test_the_sweep_finds_the_best_ddp(mib, batched):
    def measure(trial):
        return abs(trial.bucket_mib - mib) + 0.01 * (trial.batched_copy != batched)

    best = sweeps.tune_ddp(Trial("cnn", "best-ddp", 2, 2.0, True), measure)
    assert (best.bucket_mib, best.batched_copy) == (mib, batched)


@pytest.mark.parametrize(("mib", "cycle"), [(4.0, 1.0), (16.0, 8.0), (64.0, 32.0)])
def test_the_sweep_finds_the_best_horovod(mib, cycle):
    def measure(trial):
        return abs(trial.bucket_mib - mib) + abs(trial.cycle_ms - cycle)

    best = sweeps.tune_horovod(Trial("cnn", "best-horovod", 2, 16.0, cycle_ms=8.0), measure)
    assert (best.bucket_mib, best.cycle_ms) == (mib, cycle)


def test_the_wire_limit_and_the_bounds():
    cell, settings = Cell("cnn", "1gbit", 2, 2, 10**9), Settings()
    four = links.network_of(Cell("cnn", "1gbit", 16, 4, 10**9), settings)
    assert four.link(2 * 2**20) == pytest.approx(0.0263, abs=5e-5)
    assert links.bound(cell, WORKLOAD, settings, PEERS["ours"]) == pytest.approx(0.10)
    assert links.bound(cell, WORKLOAD, settings, PEERS["ours-shard"]) == pytest.approx(0.09)
    loopback = Cell("cnn", "loopback", 2, 1, 0)
    assert links.bound(loopback, WORKLOAD, settings, PEERS["ours"]) == pytest.approx(0.05)
    for link, seconds in (("half", 0.015), ("balanced", 0.03), ("twice", 0.06)):
        shaped = links.balance(Cell("cnn", link, 2, 2, 10**9), WORKLOAD, settings)
        assert links.network_of(shaped, settings).link(WORKLOAD.bytes) == pytest.approx(seconds)


def test_the_simulator_has_the_papers_network():
    network = links.network_of(Cell("", "10gbit", 32, 32, 10**10), Settings("simulator"))
    assert links.together_seconds(network, 10**6, 2) == pytest.approx(1.369e-3 + 1.5 * 1.657e-3)


def filled(folder, times, losses=()):
    with contextlib.closing(Results.resume(folder, Settings(), {})) as results:
        for (model, peer), rounds in times.items():
            cell = Cell(model, "1gbit", 2, 2, 10**9)
            write(results.workload_path(cell), WORKLOAD.to_json().encode())
            key = {"experiment": "peers", **asdict(cell), "peer": peer}
            trial = asdict(Trial(model, peer, 4, 2.0))
            rows = [
                {"round": number, **trial, **asdict(Outcome(seconds, predicted_seconds=0.104))}
                for number, seconds in enumerate([0.001, *rounds])
            ]
            rows[1] |= {"setup_seconds": 5.5, "setup_steps": 30}
            results.put("trials", rows, **key)
            if peer in losses:
                curve = [{"step": n, "loss": loss} for n, loss in enumerate(losses[peer], start=1)]
                results.put("losses", curve, **key)
    return Results.load(folder)


def test_the_tables_state_each_ratio(tmp_path, unplotted):
    times = {
        ("resnet152", "horovod-gloo"): [0.20, 0.20, 0.21],
        ("resnet152", "horovod-mpi"): [0.15, 0.40, 0.40],
        ("resnet152", "best-ddp"): [0.10, 0.11, 0.12],
        ("resnet152", "ours"): [0.09, 0.10, 0.11],
        ("transformer", "horovod-gloo"): [0.90, 0.90, 0.90],
        ("transformer", "horovod-mpi"): [0.80, 0.80, 0.80],
        ("transformer", "ddp"): [0.10, 0.10, 0.10],
        ("transformer", "best-ddp"): [0.15, 0.15, 0.15],
        ("transformer", "ours"): [0.20, 0.20, 0.20],
    }
    text = report.publish(filled(tmp_path, times), ["peers"])
    assert "CPU replays at 0.1" in text
    assert "of 3 interleaved rounds" in text
    assert "| 30 | 20 | 50 | 200 (200-210) | 400 (150-400) |  | 110 (100-120) |" in text
    assert "| 2 | 2.00x | 1.10x (tie) | 1.10x (tie) | 1.000 | 1.040 | 2.5 |" in text
    assert "| Transformer (real) | 1 Gb/s | 2 | 4.00x | 0.50x | 0.50x | 2.000 | 0.520 |" in text
    assert "| **Geometric mean, all** | 1 Gb/s |  | 2.83x | 0.74x | 0.74x | 1.414 |" in text
    assert (tmp_path / "peers.md").read_text() == text + "\n"


@pytest.mark.parametrize(("last", "status"), [(1.0001, 0), (1.01, 1), (math.nan, 1)])
def test_loss_curves_must_agree(tmp_path, unplotted, capsys, last, status):
    times = {("cnn", peer): [0.1] for peer in ("ddp", "zero", "ours")}
    filled(tmp_path, times, {"ddp": [2.0, 1.0], "zero": [2.0], "ours": [2.0, last, 0.5]})
    assert cli.main(["report", f"--output={tmp_path}"]) == status
    output, errors = capsys.readouterr()
    assert ("**no**" in output) == ("losses on cnn at 1 Gb/s differ" in errors) == bool(status)


def test_a_run_resumes_and_takes_more_cells_and_peers(tmp_path, asked):
    command = ["peers", f"--output={tmp_path}", *CHEAP]
    asked.faults[3] = KeyboardInterrupt()
    assert cli.main([*command, "--rates", "1gbit", "2gbit"]) == 130
    assert list(pd.read_csv(tmp_path / "trials.csv")["link"]) == ["1gbit"] * 2

    asked.clear()
    assert cli.main([*command, "--rates", "1gbit", "2gbit"]) == 0
    assert asked == [("2gbit", "ours-wfbp"), ("2gbit", "ours-mg")]

    asked.clear()
    assert cli.main([*command[:-2], "alone", "--rates", "1gbit"]) == 0
    assert asked == [("1gbit", peer) for peer in ("ours-wfbp", "ours-mg", "alone")]
    assert len(pd.read_csv(tmp_path / "trials.csv")) == 5
    assert len(json.loads((tmp_path / "environment.json").read_text())["runs"]) == 3


def test_experiments_in_one_command_share_their_trials(tmp_path, asked):
    assert cli.main(["paper", "ablations", f"--output={tmp_path}", *CHEAP]) == 0
    assert len(asked) == 2
    results = Results.load(tmp_path)
    for name in ("paper", "ablations"):
        (cell,) = comparisons(results, name)
        assert cell.peers == ["ours-wfbp", "ours-mg"]
        assert cell.median("ours-wfbp") == pytest.approx(1.1, rel=0.02)


def test_a_failure_costs_only_its_cell(tmp_path, asked, capsys):
    asked.faults[0] = TrialError("a rank ended")
    assert cli.main(["peers", f"--output={tmp_path}", *CHEAP, "--rates", "1gbit", "2gbit"]) == 1
    output, errors = capsys.readouterr()
    assert "| BERT-Base | 2 Gb/s | 32 |" in output
    assert "experiments: bert-base, 1gbit, 32 ranks: a rank ended" in errors


def test_a_folder_refuses_other_settings_and_a_second_run(tmp_path, unplotted, capsys):
    command = ["paper", f"--output={tmp_path}", *CHEAP]
    assert cli.main(command) == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert cli.main([*command, "--scale=0.5"]) == 2
    assert "holds results with scale 1.0, not 0.5" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with contextlib.closing(Results.resume(tmp_path, Results.load(tmp_path).settings, {})):
        assert cli.main(command) == 2
    assert "another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("environment.json", '"version": 2', '"version": 3', "has version 3"),
        ("environment.json", "{", "[", "is damaged"),
        ("trials.csv", "\n2,", "\n3,", "has version 3"),
        ("trials.csv", "step_seconds", "other", "is damaged"),
        ("trials.csv", "cnn", "../cnn", "unknown model"),
    ],
)
def test_damaged_results_are_refused(tmp_path, capsys, name, old, new, message):
    filled(tmp_path, {("cnn", "ours"): [0.1]})
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    assert cli.main(["report", f"--output={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


def test_tables_and_plots_come_again_from_the_folder_alone(tmp_path, capsys):
    names = ["contention", "paper", "scaling"]
    assert cli.main([*names, f"--output={tmp_path}", *CHEAP, "--rates=10gbit"]) == 0
    first = capsys.readouterr().out
    assert first.count("Simulated") == 3
    assert "| *BERT-Base, the paper* | 10 Gb/s | 32 | 1.09x | 1.15x |" in first
    assert "| BERT-Base | 10 Gb/s | 1024 |" in first
    for plot in tmp_path.glob("*.png"):
        plot.unlink()
    assert cli.main(["report", f"--output={tmp_path}"]) == 0
    assert capsys.readouterr().out == first
    assert all((tmp_path / f"{name}.png").read_bytes()[1:4] == b"PNG" for name in names)


@pytest.mark.parametrize("option", ["--rounds=0", "--steps=-1", "--ddp-bucket-mib=nan"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit):
        bench.main([option])
    assert "must be positive" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("peers --rates 1gb", "as in 10Gbit"),
        ("peers --rates 1gbit+1ms+2ms", "as in 1gbit+250mbit+2ms"),
        ("peers --rates 1gbit+fast", "as in 1.4ms"),
        ("peers --simulate --rates 1gbit+1ms", "only the testbed has caps"),
        ("hosts --ranks 3", "a multiple of the 2 hosts"),
        ("peers --ranks 1", "--ranks must be from 2 to 64"),
        ("peers --simulate --peers horovod-mpi", "horovod-mpi cannot be simulated"),
        ("peers --simulate --models cnn", "cnn cannot be simulated"),
        ("tensors --simulate", "Leave out --simulate"),
        ("paper scaling", "Run it with --simulate"),
        ("peers --hostfile hosts --rates 1gbit 2gbit", "State their one speed"),
        ("peers --hostfile hosts --rates 1gbit --ranks 4", "Leave out --ranks"),
        ("peers --hostfile hosts --interface none", "Set --interface to one of"),
        ("peers --hostfile missing", "No such file"),
        ("report", "holds no results"),
    ],
)
def test_bad_choices_leave_no_folder(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("localhost\n127.0.0.1\n")
    assert cli.main([*arguments.split(), "--output=out"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_hostfiles(tmp_path):
    path = tmp_path / "hosts"
    path.write_text("# rack 1\nnode-1 slots=4  # GPUs\n\n10.0.0.2\n")
    assert read_hostfile(path) == {"node-1": 4, "10.0.0.2": 1}
    for text in ("a;true", "-v slots=2", "a slots=0", "a slots=two", "a\na"):
        path.write_text(text)
        with pytest.raises(ValueError, match="Name each host once"):
            read_hostfile(path)
    for text in ("", "a", "a slots=9999"):
        path.write_text(text)
        with pytest.raises(ValueError, match="Give 2 to"):
            read_hostfile(path)


@pytest.mark.parametrize("commit", ["no-such-commit", "--list"])
def test_a_comparison_needs_a_commit_that_exists(commit, capfd):
    assert against.main(["--", commit]) == 2
    assert f"git cannot export {commit!r}" in capfd.readouterr().err


def test_a_comparison_starts_the_worker_that_each_side_has(tmp_path):
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments" / "worker.py").touch()
    for code in (tmp_path, ROOT):
        launch = against.from_folder(Launch([], 2), code)
        assert (launch.code / f"{launch.worker.replace('.', '/')}.py").exists()


def test_a_comparison_tunes_both_sides_and_alternates_their_turns():
    asked = []

    class Side:
        def __init__(self, name, *seconds):
            self.name, self.seconds = name, iter(seconds)

        def ask(self, request, *_, **__):
            asked.append(self.name if request == "trial" else ".")
            return [{"step_seconds": 0.0}, {"step_seconds": next(self.seconds, None)}]

    sides = [Side("a", 99, 1, 2, 9), Side("b", 99, 6, 5, 4)]
    assert against.one_round(sides, "cnn", first=1, turns=3) == [2, 5]
    assert "".join(asked) == "ba" + "ab" + "ba" + "ab" + ".."
