"""Reports, from observations that are built by hand and from one real job."""

import contextlib
import io
import json
import os
import random
import sys
import warnings
from dataclasses import replace
from html.parser import HTMLParser
from itertools import pairwise

import pytest
from launching import RANKS, command, run

from ascwfbp.profiler.observation import Observation, Trace
from ascwfbp.report import Report, is_asked, save_if_asked
from ascwfbp.solver import CodecCost, Gradient, Network, Workload, simulate, solve, solve_cycle
from ascwfbp.solver.wire import in_format

GIGABIT = Network.linear(1e-3, 12e-9, 2)
FAST = Network.linear(5e-5, 1e-10, 2)


INT8 = CodecCost("int8", 0.25, 0.0, 0.009)


def observe(network, slowness=(1, 1, 1, 1), strategy="buckets:4MB", layers=20, name="layer"):
    """What rank 0 would see of 40 MB of gradients and 152 ms of compute, if the model held."""
    scale = max(slowness)
    gradients = [
        Gradient(f"{name}{i}", 40_000_000 // layers, scale * (0.05 + 0.1 * (i + 1) / layers))
        for i in range(layers)
    ]
    workload = Workload(gradients, 0.05 * scale, 0.1 * scale, 0.002 * scale, codecs=[INT8])
    schedule = solve(workload, network, strategy, 2)
    timeline = simulate(schedule, workload, network)
    step, own = timeline.step_seconds, slowness[0]
    waits = ((0.15 * own, step - 0.002 * own),)
    return Observation(
        schedule=schedule,
        workload=workload,
        network=network,
        hosts=tuple(f"host{rank}" for rank in range(len(slowness))),
        interface="eth0",
        transport="gloo",
        rank_compute_seconds=tuple(0.152 * factor for factor in slowness),
        step_seconds=step,
        wait_seconds=step - 0.152 * own,
        trace=Trace(0.05 * own, 0.15 * own, step, timeline.transfers, (), waits),
        trials=((schedule, step), (solve(workload, network, "single"), step * 1.25)),
        settled=True,
        step=30,
        overlap=False,
        shard=False,
    )


def test_a_wait_that_the_profile_does_not_explain_is_blamed_on_nothing():
    seen = observe(FAST)
    report = Report(replace(seen, step_seconds=0.4, wait_seconds=0.248))
    assert report.cause == "unknown"
    assert "far apart" in str(report)


def test_gradients_that_come_at_once_are_pointed_out():
    seen = observe(GIGABIT)
    late = [replace(gradient, ready_seconds=0.15) for gradient in seen.workload.gradients]
    compiled = replace(seen, workload=Workload(late, 0.15, 0.0))
    assert "one graph" in str(Report(compiled)) and "one graph" not in str(Report(seen))


def gains(report):
    return {advice.name: advice.gain for advice in report.advice}


def test_a_slow_link():
    report = Report(observe(GIGABIT))
    assert report.cause == "link"
    # The first 4 MB are ready at 60 ms, and the link is then busy for 1 + 480 ms.
    assert report.exposed_seconds == pytest.approx(0.060 + 0.481 - 0.150)
    assert report.hidden_seconds == pytest.approx(0.090)
    assert report.compute_seconds == pytest.approx(0.152)
    assert set(gains(report)) == {"bandwidth", "batch", "wire", "overlap"}
    assert report.advice[0].name == "bandwidth"
    assert gains(report)["wire"] == pytest.approx((0.058 + 0.480) / (0.062 + 0.120), rel=0.03)
    assert "by 0.90% (measured)" in " ".join(str(report).split())
    # Overlap can at best leave the link as the whole step.
    assert 1.05 < gains(report)["overlap"] <= (0.058 + 0.480) / 0.480
    text = str(report)
    for fact in ("gloo on eth0", "1.00 ms", "83.3 MB/s", "Lower bound", "mg-wfbp", "(simulated)"):
        assert fact in text
    assert max(map(len, text.splitlines())) <= 100


def test_latency_is_told_from_bandwidth():
    report = Report(observe(Network.linear(0.1, 1e-11, 2), strategy="single"))
    assert report.cause == "link"
    assert set(gains(report)) == {"latency", "batch"}


@pytest.mark.parametrize("slowness", [(1, 1, 2, 1), (2, 1), (1, 2)])
def test_a_slow_rank_is_named_whichever_rank_reports(slowness):
    report, slow = Report(observe(FAST, slowness)), slowness.index(2)
    assert (report.cause, report.slowest_rank) == ("rank", slow)
    assert f"rank {slow} (host{slow})" in str(report).splitlines()[0]
    assert gains(report) == {"rank": pytest.approx(2, rel=0.01)}
    assert report.exposed_seconds < 0.001


def test_a_slow_rank_behind_a_full_link_is_not_the_cause():
    seen = observe(Network.linear(1e-3, 8e-9, 2), (1, 2))
    assert seen.step_seconds - 0.304 < 0.152  # Its lag is longer than the exposed communication.
    assert Report(seen).cause == "link"


@pytest.mark.parametrize("slowness", [(1, 1.04, 1, 1), (1,)])
def test_a_compute_bound_job_gets_no_advice(slowness):
    report = Report(observe(FAST, slowness))
    assert (report.cause, report.advice) == ("compute", ())


def test_compute_that_has_changed_since_the_profile_is_still_compute():
    slower = Report(replace(observe(FAST), step_seconds=0.4))
    assert slower.cause == "compute"
    faster = Report(replace(observe(GIGABIT), step_seconds=0.49, wait_seconds=0.45))
    assert faster.compute_seconds == pytest.approx(0.04)


def test_a_fast_rank_that_has_sped_up_does_not_excuse_the_slow_one():
    seen = observe(FAST, (0.02, 1))
    report = Report(replace(seen, wait_seconds=seen.step_seconds - 0.001))
    assert (report.cause, report.slowest_rank) == ("rank", 1)


def test_it_says_when_one_rank_alone_would_be_faster():
    assert "one alone would be faster" in str(Report(observe(GIGABIT, (1, 1))))
    assert "one alone" not in str(Report(observe(FAST, (1, 1))))


def test_what_is_done_already_is_not_advised():
    seen = replace(observe(GIGABIT), overlap=True, wire="auto")
    assert set(gains(Report(seen))) == {"bandwidth", "batch"}


def test_a_job_with_compression_is_not_advised_what_it_would_refuse():
    seen = observe(GIGABIT)
    assert "wire" not in gains(Report(replace(seen, workload=replace(seen.workload, codecs=None))))


def test_a_coded_job_is_shown_its_formats_the_bytes_saved_and_the_error():
    seen = observe(GIGABIT)
    coded = replace(seen, schedule=in_format(seen.schedule, "int8"), wire="int8")
    text = " ".join(str(Report(coded)).split())
    assert "Coding saves 30.00 MB of 40.00 MB" in text
    assert "40.00 MB 10.00 MB 0.00 ms 0.90%" in text
    assert "Coding saves" not in str(Report(seen))


def test_a_poor_chosen_strategy_is_pointed_out():
    seen = replace(observe(GIGABIT, strategy="single"), trials=())
    assert gains(Report(seen))["schedule"] == pytest.approx(0.633 / 0.538, rel=0.01)


def test_the_tuner_s_state_and_trials():
    seen = observe(GIGABIT)
    text = str(Report(seen))
    assert "tuning has finished" in text and "543.0 ms  chosen" in text and "678.8 ms" in text
    text = str(Report(replace(seen, settled=False, trace=None)))
    assert "still running" in text and "chosen" not in text


def tracks_of(path):
    events = json.loads(path.read_text())["traceEvents"]
    titles = {e["pid"]: e["args"]["name"].split()[0] for e in events if e["name"] == "process_name"}
    tracks = {}
    for thread in (e for e in events if e["name"] == "thread_name"):
        bars = [e for e in events if e["ph"] == "X" and e["tid"] == thread["tid"]]
        assert all(bar["dur"] >= 0 for bar in bars)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(bars))
        tracks[titles[thread["pid"]], thread["args"]["name"]] = bars
    return tracks


def test_the_trace_has_a_track_for_each_lane(tmp_path):
    Report(observe(GIGABIT)).save_trace(tmp_path / "trace.json")
    tracks = tracks_of(tmp_path / "trace.json")
    names = ("compute", "lane 0", "lane 1")
    assert list(tracks) == [(title, name) for title in ("Predicted", "Measured") for name in names]
    assert [(bar["name"], bar["ts"]) for bar in tracks["Measured", "compute"]] == [
        ("forward", 0),
        ("backward", 50_000),
        ("wait", 150_000),
        ("update", 541_000),
    ]
    assert [bar["name"][-1] for bar in tracks["Measured", "lane 1"]] == list("13579")


@pytest.mark.parametrize("seed", range(8))
def test_overlapped_and_sharded_steps_are_drawn_whole(seed, tmp_path):
    chance, shard = random.Random(seed), bool(seed % 2)
    network = Network.linear(chance.uniform(0, 3e-3), chance.uniform(3e-9, 2e-8), 2)
    seen = observe(network, layers=chance.randint(2, 6))
    mirrored = [
        replace(g, needed_seconds=max(0.15 - g.ready_seconds, 0) / 2)
        for g in seen.workload.gradients
    ]
    workload = replace(seen.workload, gradients=mirrored)
    schedule = solve_cycle(workload, network, 2, shard=shard, overlap=seed < 6 or not shard)
    seen = replace(seen, schedule=schedule, workload=workload, trace=None, shard=shard)
    report = Report(replace(seen, overlap=schedule.overlaps))
    assert f"{schedule.lower_bound_seconds * 1e3:.1f} ms" in str(report).split("Lower bound")[1]
    report.save_trace(tmp_path / "trace.json")
    compute, *lanes = tracks_of(tmp_path / "trace.json").values()
    assert sum(bar["dur"] for bar in compute) == pytest.approx(schedule.step_seconds * 1e6, abs=9)
    assert sum(map(len, lanes)) == len(schedule.transfers) * (1 + shard)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    name = '</title><script>"é&amp;\x1b[2J\n\ud800'
    shown = '</title><script>"é&amp;\\x1b[2J\\n\\ud800'
    seen = observe(FAST, (1, 2), name=name)
    schedule = replace(seen.schedule, strategy=name)
    report = Report(replace(seen, hosts=("a", name), interface=name, schedule=schedule))
    assert shown in str(report) and str(report).replace("\n", "").isprintable()
    report.save_html(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert "svg" in page.tags and not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"} and "url(" not in page.text
    assert f"rank 1 ({shown})" in page.text and f"{shown}0 .. {shown}1" in page.text
    report.save_trace(tmp_path / "trace.json")
    assert shown in tracks_of(tmp_path / "trace.json")["Predicted", "lane 0"][0]["args"]["holds"]


@pytest.mark.parametrize(("asked", "stem"), [("new/folder", "report"), ("new/folder/a.html", "a")])
def test_the_variable_keeps_optimizers_apart(asked, stem, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ASCWFBP_REPORT", str(tmp_path / asked))
    for number, network in ((0, FAST), (1, FAST), (0, GIGABIT)):
        save_if_asked(observe(network, layers=2), number)
    folder = tmp_path / "new" / "folder"
    assert {path.name for path in folder.iterdir()} == {
        f"{stem}{number}{suffix}" for number in ("", "-2") for suffix in (".html", ".trace.json")
    }
    assert "bottleneck" in Page(folder / f"{stem}.html").text
    assert "compute-bound" in Page(folder / f"{stem}-2.html").text
    assert str(folder / f"{stem}-2.trace.json") in caplog.text


def test_a_report_that_cannot_be_written_never_stops_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASCWFBP_REPORT", "")
    save_if_asked(observe(FAST))
    assert not is_asked() and not list(tmp_path.iterdir())
    (tmp_path / "taken").write_text("mine")
    monkeypatch.setenv("ASCWFBP_REPORT", "taken")
    with pytest.warns(UserWarning, match="ASCWFBP_REPORT is 'taken'"):
        save_if_asked(observe(FAST))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save_if_asked(observe(FAST))
    assert (tmp_path / "taken").read_text() == "mine"


@pytest.mark.parametrize("name", ["report.html", "report.trace.json"])
def test_the_variable_replaces_only_reports(name, tmp_path, monkeypatch):
    mine = '<!doctype html>{"traceEvents": []} Notes on the ascwfbp report and the ascwfbp trace'
    (tmp_path / name).write_text(mine)
    monkeypatch.setenv("ASCWFBP_REPORT", str(tmp_path))
    with pytest.warns(UserWarning, match=f"would overwrite .*{name}"):
        save_if_asked(observe(FAST, layers=2))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: mine}


def test_escapes_in_the_folder_s_name_are_not_printed(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ASCWFBP_REPORT", str(tmp_path / "a\x1b[2J"))
    save_if_asked(observe(FAST, layers=2))
    (said,) = caplog.messages
    assert "\x1b" not in said and r"a\x1b[2J/report.html" in said


@pytest.mark.parametrize("folder", ["reports", "taken"])
@pytest.mark.parametrize("fault", ["full", "no reader", "closed"])
def test_a_broken_standard_error_never_stops_a_job(fault, folder, tmp_path, monkeypatch):
    (tmp_path / "taken").write_text("mine")
    monkeypatch.setenv("ASCWFBP_REPORT", str(tmp_path / folder))
    reader, writer = os.pipe()
    os.close(reader)
    warned = []

    def show(message, *_):
        warned.append(message)
        with contextlib.suppress(OSError):  # As Python's own does.
            sys.stderr.write(str(message))

    with open(writer, "wb", 0) as pipe, open("/dev/full", "wb", 0) as full:
        stream = io.TextIOWrapper(full if fault == "full" else pipe, write_through=True)
        if fault == "closed":
            stream.close()
        with contextlib.redirect_stderr(stream), warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = show
            save_if_asked(observe(FAST, layers=2))
    assert (tmp_path / "reports/report.html").exists() == (not warned) == (folder == "reports")


def test_a_real_job_names_its_slow_rank(tmp_path):
    job = command("torchrun", 2, RANKS / "reporting.py")
    outcome = run(job, tmp_path, ASCWFBP_REPORT="reports")
    assert outcome.status == 0, outcome.output
    for rank in range(2):
        said = json.loads((tmp_path / f"said.{rank}.json").read_text())
        assert said == ["rank", 1, True, "rank", True], outcome.output
    assert "A slow rank holds up the job: rank 1" in Page(tmp_path / "reports/report.html").text
    tracks = tracks_of(tmp_path / "reports/report.trace.json")
    assert len(tracks["Measured", "lane 0"]) == len(tracks["Predicted", "lane 0"]) > 0
