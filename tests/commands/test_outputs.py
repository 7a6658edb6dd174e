"""What commands and `save` may replace, and how files' names are printed."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from ascwfbp.base.outputs import check_output
from ascwfbp.commands.cli import main
from ascwfbp.profiler.operators.trained import SHIPPED
from ascwfbp.solver import Gradient, Network, Schedule, Slice, Workload

PLAN = ["plan", "layers.json", "--network", "network.json"]
EMPTY = Schedule(())
ODD = "a\x1b[2J\r\x9b"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Workload((Gradient("a", 4, 1),), 0, 1).save("layers.json")
    Network.linear(1e-3, 1e-9, 2).save("network.json")


@pytest.mark.parametrize("content", ["my notes", Workload((), 0, 0).to_json()], ids=len)
@pytest.mark.parametrize(
    "command",
    [
        [*PLAN, "--output"],
        [*PLAN, "--plot"],
        ["layout", "absent:f", "--devices", "2", "--output"],
        ["doctor", "--gpu", "-o"],
    ],
    ids=" ".join,
)
def test_another_kind_of_file_is_kept(command, content, capsys):
    Path("mine.svg").write_text(content)
    os.symlink("mine.svg", "link.svg")
    for name in ("mine.svg", "link.svg"):
        assert main([*command, name]) == 2
        assert f"would overwrite '{name}', which is not a" in capsys.readouterr().err
    assert Path("mine.svg").read_text() == content


@pytest.mark.parametrize("output", ["network.json", "times/a.json", str(SHIPPED)], ids=len)
def test_the_estimator_keeps_its_inputs_and_other_files(output, monkeypatch, capsys):
    gathering = "ascwfbp.profiler.operators.training.gathering"
    monkeypatch.setattr("ascwfbp.commands.estimator.command.require_torch", lambda *_: None)
    monkeypatch.setattr(f"{gathering}.gather", lambda *_: pytest.fail("the work began"))
    monkeypatch.setattr(f"{gathering}.files", lambda folder, *_: {0: folder / "a.json"})
    os.mkdir("times")
    assert main(["estimator", "--samples", "times", "-o", output]) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_an_input_is_kept_under_any_name(capsys):
    os.symlink("network.json", "link.json")
    for name in ("link.json", "./layers.json"):
        assert main([*PLAN, "--output", name]) == 2
        assert "would overwrite the input" in capsys.readouterr().err


@pytest.mark.parametrize("picture", ["plan.png", "plan.svg", "plan.pdf"])
def test_empty_files_and_earlier_outputs_are_replaced(picture):
    Path(picture).touch()
    EMPTY.save("plan.json")
    for _ in range(2):
        assert main([*PLAN, "--output", "plan.json", "--plot", picture]) == 0
    assert Schedule.load("plan.json").tensor_bytes == {"a": 4} and os.path.getsize(picture)


def test_a_long_trace_is_known_by_its_end():
    events = '{"ph": "X"}, ' * 20_000
    about = '{"kind": "ascwfbp trace", "version": 1}'
    Path("t.json").write_text(f'{{"traceEvents": [{events}{{}}], "otherData": {about}}}\n')
    check_output("t.json", "-o", "trace")
    with pytest.raises(ValueError, match="not a report file"):
        check_output("t.json", "-o", "report")


def test_a_pipe_is_written_to():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert main([*PLAN, "--output", "pipe"]) == 0
        assert Schedule.from_json(reader.read()).tensor_bytes == {"a": 4}


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o750])
@pytest.mark.parametrize("name", ["plan.json", "link.json"])
def test_saving_keeps_permissions_and_links(mode, name):
    Path("plan.json").touch()
    os.chmod("plan.json", mode)
    os.utime("plan.json", (1, 1))
    os.symlink("plan.json", "link.json")
    EMPTY.save(name)
    now = os.stat("plan.json")
    assert stat.S_IMODE(now.st_mode) == mode and now.st_mtime > 1
    assert os.path.islink("link.json") and Schedule.load("plan.json") == EMPTY


def test_a_new_file_has_the_usual_permissions():
    Path("usual").touch()
    os.symlink("plan.json", "link.json")
    EMPTY.save("link.json")
    assert os.stat("plan.json").st_mode == os.stat("usual").st_mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_saving_keeps_the_owner():
    os.chown("layers.json", 1234, 4321)
    EMPTY.save("layers.json")
    assert (os.stat("layers.json").st_uid, os.stat("layers.json").st_gid) == (1234, 4321)


def test_a_loop_of_links_gets_a_message(capsys):
    os.symlink("loop", "loop")
    assert main([*PLAN, "--output", "loop"]) == 2
    assert "is not writable" in capsys.readouterr().err
    with pytest.raises(OSError, match="symbolic links"):
        EMPTY.save("loop")


def test_what_is_read_only_is_refused(monkeypatch, capsys):
    if os.geteuid() == 0:  # Root may write anywhere.
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & stat.S_IWUSR)
    EMPTY.save("plan.json")
    os.chmod("plan.json", 0o444)
    os.mkdir("locked", 0o555)
    for name in ("plan.json", "locked/plan.json"):
        assert main([*PLAN, "--output", name]) == 2
        assert "is not writable" in capsys.readouterr().err
    with pytest.raises(PermissionError):
        EMPTY.save("plan.json")


@pytest.mark.parametrize(
    "command",
    [
        ["show", ODD],
        ["show", f"absent{ODD}"],
        ["show", "layers.json", ODD],
        ["plan", "layers.json", "--network", f"{ODD}.json", "--contention", "2"],
        ["layout", "absent:f", "--devices", "2", "--network", f"{ODD}.json"],
        [*PLAN, "--output", ODD],
    ],
    ids=len,
)
def test_escapes_in_a_name_are_shown_and_not_sent(command, capsys):
    Path(ODD).write_text("my notes")
    os.link("network.json", f"{ODD}.json")
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(command))
    said = capsys.readouterr().err
    assert r"a\x1b[2J\r\x9b" in said and said.replace("\n", "").isprintable()


def test_load_escapes_the_name():
    Path(ODD).write_text("my notes")
    with pytest.raises(ValueError, match=r"^a\\x1b\[2J\\r\\x9b: not a schedule"):
        Schedule.load(ODD)


def test_a_huge_name_is_not_quoted_whole():
    for make in (lambda name: Slice(name, 0, -1), lambda name: Gradient(name, -1, 0)):
        with pytest.raises(ValueError, match=r"of 'x{200}' must be"):
            make("x" * 10**6)


def test_a_line_that_is_lost_does_not_change_the_status(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", "from ascwfbp.base.text import tell; tell('news')"]
    assert subprocess.run(command, capture_output=True, timeout=60).stderr == b"news\n"
    with open("/dev/full", "wb") as full:
        assert subprocess.run(command, stderr=full, timeout=60).returncode == 0
