import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from ascwfbp.commands.cli import main
from ascwfbp.commands.processes import CommandError, end_tree
from ascwfbp.commands.testbed import command as testbed
from ascwfbp.commands.testbed.network import MIN_BURST_BYTES

DEADLINE_SECONDS = 90
MPI = pytest.mark.mpi
LAUNCHERS = ["gloo", pytest.param("mpi", marks=MPI)]


@pytest.fixture
def launch(tmp_path):
    """Starts a script on a testbed, in tmp_path, as a user whose venv is not activated."""
    try:
        testbed.unshare_command()
    except CommandError as error:
        pytest.skip(str(error))
    started = []

    def start(options, script, *arguments):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(textwrap.dedent(script))
        folders = os.environ["PATH"].split(os.pathsep)
        others = [folder for folder in folders if folder != str(Path(sys.executable).parent)]
        command = [sys.executable, "-m", "ascwfbp", "testbed", *options.split()]
        started.append(
            subprocess.Popen(
                [*command, "--", "python", path, *arguments],
                cwd=tmp_path,
                env={**os.environ, "PATH": os.pathsep.join(others)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start
    for child in started:
        end_tree(child)


def finish(child, status=0):
    output, errors = child.communicate(timeout=DEADLINE_SECONDS)
    assert child.returncode == status, errors
    return output, errors


def wait_for(condition, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.horovod
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_horovod_and_ddp_run_over_the_shaped_links(launch, launcher, tmp_path):
    script = """
        import json, os, socket, sys, time
        import horovod.torch as hvd, psutil, torch, torch.distributed as dist

        hvd.init()
        dist.init_process_group("gloo", rank=hvd.rank(), world_size=hvd.size())
        report = {
            "mpi": hvd.mpi_enabled(),
            "host": [socket.gethostname(), hvd.local_size()],
            "address": psutil.net_if_addrs()["eth0"][0].address,
            "routes": len(open("/proc/net/route").readlines()) - 1,
            "environment": dict(os.environ),
            "prefix": sys.prefix,
            "arguments": sys.argv[1:],
        }
        for name, reduce in [
            ("horovod", lambda values: hvd.allreduce_(values, op=hvd.Sum)),
            ("ddp", dist.all_reduce),
        ]:
            values = torch.full((2**19,), hvd.rank() + 1.0)
            start = time.monotonic()
            reduce(values)
            report[name] = values.unique().tolist(), time.monotonic() - start
        with open(f"rank{hvd.rank()}.json", "w") as file:
            json.dump(report, file)
        dist.destroy_process_group()
    """
    arguments = ["two words", "--", "$HOME", "it's", "-np"]
    finish(launch(f"--hosts 2 --rate 50mbit --launcher {launcher}", script, *arguments))

    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert reports[0]["address"] != reports[1]["address"]
    for rank, report in enumerate(reports):
        assert report["mpi"] == (launcher == "mpi")
        assert report["host"] == [f"host{rank}", 1]
        assert report["routes"] == 1  # Its own subnet, and no way out.
        assert report["prefix"] == sys.prefix
        assert report["arguments"] == arguments
        assert report["environment"]["MASTER_ADDR"] == reports[0]["address"]
        for name in ["HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]:
            assert report["environment"][name] == "eth0"
        for library in ["horovod", "ddp"]:
            assert report[library][0] == [3.0]
    for library in ["horovod", "ddp"]:
        seconds = max(report[library][1] for report in reports)
        assert seconds >= (2**21 - 2 * MIN_BURST_BYTES) * 8 / 50e6


@pytest.mark.horovod
def test_a_flow_is_capped_and_delayed(launch, tmp_path):
    """Shaping only ever slows, so a busy machine cannot fail these bounds."""
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("--delay needs /dev/net/tun")
    script = """
        import json, os, pathlib, socket, subprocess, time

        socket.setdefaulttimeout(60)
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if socket.gethostname() == "host0":
            server = socket.create_server(address)
            pathlib.Path("listening").touch()
            seconds = []
            for _ in range(6):
                with server.accept()[0] as peer:
                    start = time.monotonic()
                    peer.sendall(b"!")
                    first = peer.recv(1)
                    answered = time.monotonic()
                    assert first + peer.makefile("rb").read() == bytes(range(256)) * 2**11
                    seconds.append([answered - start, time.monotonic() - start])
            pathlib.Path("seconds").write_text(json.dumps(seconds))
        else:
            deadline = time.monotonic() + 60
            while not os.path.exists("listening") and time.monotonic() < deadline:
                time.sleep(0.05)
            for _ in range(6):
                with socket.create_connection(address) as peer:
                    peer.recv(1)
                    peer.sendall(bytes(range(256)) * 2**11)
            with open("classes", "w") as file:
                subprocess.run("tc -s class show dev eth0".split(), stdout=file, check=True)
    """
    finish(launch("--flow-rate 10mbit --delay 5ms", script))
    round_trips, transfers = zip(*json.loads((tmp_path / "seconds").read_text()), strict=True)
    assert min(round_trips) >= 0.01
    assert min(transfers) >= (2**19 - 1.5 * MIN_BURST_BYTES) * 8 / 10e6
    sent = re.findall(r"class htb .*\n Sent (\d+)", (tmp_path / "classes").read_text())
    assert sum(int(size) > 2**19 for size in sent) > 1  # Each flow has a cap of its own.


@pytest.mark.horovod
@pytest.mark.parametrize("launcher", ["gloo", pytest.param("mpi", marks=[MPI, pytest.mark.slow])])
def test_by_hosts_a_byte_crosses_the_link_once(launch, launcher, tmp_path):
    script = """
        import json, socket, sys
        import psutil, torch
        import ascwfbp
        from ascwfbp.lanes import Lanes, Route
        from ascwfbp.lanes.world import find_world

        def sent():
            lanes.gather(b"", "Pausing")
            count = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
            lanes.gather(b"", "Pausing")
            return count

        lanes = Lanes(find_world(), 60)
        lanes.open([torch.device("cpu")], 1, sys.argv[1])
        lanes.open_twins("cpu", 1)
        values, shares = torch.ones(2**21), []
        for lane in (0, Route(0, by_hosts=True)):
            for start in (lanes.all_reduce, lanes.reduce_scatter, lanes.all_gather):
                before = sent()
                lanes.wait(start(lane, values), "Sending")
                shares.append((sent() - before) / values.nbytes)
        with open(f"rank{lanes.rank}.json", "w") as file:
            json.dump([socket.gethostname(), ascwfbp.local_rank(), lanes.teams, shares], file)
        lanes.close()
    """
    finish(launch(f"--ranks-per-host 2 --launcher {launcher}", script, launcher))
    for rank in range(4):
        *place, shares = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert place == [f"host{rank // 2}", rank % 2, [[0, 1], [2, 3]]]
        half = 1.0 if launcher == "gloo" else 0.75  # Straight to every rank, or round a ring.
        assert shares == pytest.approx([1.5, half, half, 1.0, 0.5, 0.5], rel=0.15)


@pytest.mark.horovod
def test_two_senders_share_the_receivers_link_at_a_new_rate(launch, tmp_path):
    script = """
        import os, pathlib, socket, time
        from ascwfbp.commands.testbed.network import set_rate

        socket.setdefaulttimeout(60)
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if socket.gethostname() == "host0":
            set_rate(3, 20_000_000)
            server = socket.create_server(address)
            pathlib.Path("listening").touch()
            peers = [server.accept()[0] for _ in range(2)]
            start = time.monotonic()
            for peer in peers:
                peer.sendall(b"!")
            for peer in peers:
                assert len(peer.makefile("rb").read()) == 2**20
            pathlib.Path("seconds").write_text(str(time.monotonic() - start))
        else:
            deadline = time.monotonic() + 60
            while not os.path.exists("listening") and time.monotonic() < deadline:
                time.sleep(0.05)
            with socket.create_connection(address) as peer:
                peer.recv(1)
                peer.sendall(bytes(2**20))
    """
    finish(launch("--hosts 3 --rate 1gbit", script))
    assert float((tmp_path / "seconds").read_text()) >= (2**21 - MIN_BURST_BYTES) * 8 / 20e6


@pytest.mark.horovod
def test_the_loopback_is_one_host_with_no_other_link(launch):
    script = """
        import os, socket

        names = ["HOROVOD_LOCAL_SIZE", "GLOO_SOCKET_IFNAME", "MASTER_ADDR"]
        links = [name for _, name in socket.if_nameindex() if name.startswith(("eth", "port"))]
        print(*map(os.environ.get, names), links)
    """
    output, _ = finish(launch("--hosts 3 --rate loopback", script))
    assert output.count("3 lo 127.0.0.1 []") == 3


@pytest.mark.horovod
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_testbeds_at_once_pass_on_output_and_status(launch, launcher, tmp_path):
    script = """
        import os, socket, sys, time

        if socket.gethostname() == "host0":
            time.sleep(60)
        server = socket.create_server(("host1", 5000))
        open("up" + sys.argv[1], "w").close()
        deadline = time.monotonic() + 60
        while not all(map(os.path.exists, ["up7", "up9"])):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        os.write(1, b"result\\n")
        os.write(2, b"complaint\\n")
        sys.exit(int(sys.argv[1]))
    """
    children = {status: launch(f"--launcher {launcher}", script, str(status)) for status in (7, 9)}
    for status, child in children.items():
        output, errors = finish(child, status)
        assert "result" in output
        assert "complaint" in errors


@pytest.mark.horovod
@pytest.mark.parametrize(
    ("launcher", "ending", "status"),
    [
        ("gloo", signal.SIGINT, 130),
        pytest.param("mpi", signal.SIGTERM, 143, marks=MPI),
        ("gloo", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_nothing_is_left_after_a_signal(launch, launcher, ending, status, tmp_path):
    script = """
        import socket, subprocess, time

        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.Popen(["sleep", "120"], start_new_session=True, **quiet)
        open(socket.gethostname(), "w").close()
        time.sleep(120)
    """

    def machine():
        folders = [Path("/run/ascwfbp"), Path("/run/netns"), Path("/etc/netns")]
        return (
            [sorted(folder.iterdir()) if folder.exists() else None for folder in folders],
            Path("/etc/hosts").read_text(),
            Path("/proc/self/mountinfo").read_text(),
            sorted(psutil.net_if_addrs()),
            os.uname().nodename,
        )

    before = machine()
    child = launch(f"--launcher {launcher}", script)
    wait_for(lambda: len(list(tmp_path.glob("host?"))) == 2 or child.poll() is not None)
    assert child.poll() is None, child.communicate(timeout=10)
    family = psutil.Process(child.pid).children(recursive=True)
    assert sum(process.name() == "sleep" for process in family) == 2
    assert machine() == before

    child.send_signal(ending)
    finish(child, status)
    # A namespace lasts only while a process or a mount holds it.
    wait_for(lambda: not any(map(running, family)), seconds=10)
    assert machine() == before


@pytest.mark.parametrize(
    ("text", "bits_per_second"), [("1gbit", 10**9), ("2.5Gbit", 25 * 10**8), ("100kbit", 10**5)]
)
def test_rates(text, bits_per_second):
    assert testbed.parse_rate(text) == bits_per_second


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hosts 0 -- true", "--hosts must be from 1 to 64"),
        ("--hosts 65 -- true", "--hosts must be from 1 to 64"),
        ("--rate 1gb -- true", "as in 10Gbit"),
        ("--rate 1000 -- true", "as in 10Gbit"),
        ("--rate 10kbit -- true", "from 100kbit to 100gbit"),
        ("--rate 0mbit -- true", "from 100kbit to 100gbit"),
        ("--flow-rate 1kbit -- true", "--flow-rate must be from 100kbit"),
        ("--ranks-per-host 33 -- true", "--ranks-per-host must be from 1 to 32, not 33"),
        ("--ranks-per-host 0 -- true", "--ranks-per-host must be from 1 to 32, not 0"),
        ("--delay 2 -- true", "--delay must be at most 200ms, not 2"),
        ("--delay soon -- true", "as in 1.4ms"),
        ("--rate loopback --delay 1ms -- true", "give a --rate"),
        ("--hosts 2 --", "give a command"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["testbed", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("tc", "tc was not found: install iproute2"),
        ("horovodrun", "ascwfbp install-horovod"),
        ("train", "train was not found"),
        (None, "namespaces are not allowed here (Operation not permitted). Run as root"),
    ],
)
def test_what_is_missing_is_named(missing, message, tmp_path, monkeypatch, capsys):
    for tool in {"unshare", "mount", "ip", "tc", "horovodrun", "train"} - {missing}:
        (tmp_path / tool).write_text("#!/bin/sh\necho Operation not permitted >&2\nexit 1\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setattr(testbed, "search_path", lambda: str(tmp_path))
    assert main(["testbed", "--", "train"]) == 2
    assert message in capsys.readouterr().err


def test_the_tool_does_not_load_torch():
    script = "import sys, ascwfbp.commands.testbed.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
