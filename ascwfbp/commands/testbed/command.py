"""`ascwfbp testbed`: run a command under horovodrun on rate-limited hosts on this machine.

This process changes nothing on the machine. It starts `testbed_init` as process 1 of new mount,
network and process namespaces, and holds a pipe to it. However this process ends, the pipe closes,
process 1 exits, and the kernel removes every process, link and mount of the testbed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from ascwfbp.commands.processes import CommandError, end_tree
from ascwfbp.commands.testbed.init import GRACE_SECONDS
from ascwfbp.commands.testbed.network import LOOPBACK, MAX_HOSTS, Shape
from ascwfbp.commands.testbed.testbed_host import shell_status
from ascwfbp.commands.units import parse_bandwidth, parse_seconds

MAX_DELAY_SECONDS = 0.2
_NAMESPACES = ["--mount", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_FIXES = {
    "unshare": "install util-linux",
    "mount": "install util-linux (on Debian, the package mount)",
    "ip": "install iproute2",
    "tc": "install iproute2 (on Fedora, iproute-tc)",
    "horovodrun": "run `ascwfbp install-horovod`",
    "mpirun": "install Open MPI (on Debian, openmpi-bin), or use --launcher gloo",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND ..."
    parser.add_argument("--hosts", type=int, default=2, help="how many hosts (default: 2)")
    parser.add_argument(
        "--ranks-per-host", type=int, default=1, metavar="N", help="on each host (default: 1)"
    )
    parser.add_argument(
        "--rate",
        default="1gbit",
        help="each host's link in each direction, or loopback for one host (default: 1gbit)",
    )
    parser.add_argument(
        "--flow-rate",
        metavar="RATE",
        help="a cap on each connection, as clouds have (default: none)",
    )
    parser.add_argument(
        "--delay", metavar="TIME", help="from one host to another, as in 2ms (default: none)"
    )
    parser.add_argument(
        "--launcher",
        choices=["gloo", "mpi"],
        default="gloo",
        help="run horovodrun --gloo or horovodrun --mpi (default: gloo)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("give a command, as in `ascwfbp testbed --hosts 4 -- python train.py`")
    shape = _shape(args)
    path = search_path()
    for tool, fix in _FIXES.items():
        if (tool != "mpirun" or args.launcher == "mpi") and not shutil.which(tool, path=path):
            raise CommandError(f"{tool} was not found: {fix}")
    if not shutil.which(command[0], path=path):
        raise CommandError(f"{command[0]} was not found, or is not executable")

    init = [sys.executable, "-m", "ascwfbp.commands.testbed.init"]
    settings = [json.dumps(asdict(shape)), args.launcher]
    return _supervise([*unshare_command(), *init, *settings, *command], path)


def _shape(args: argparse.Namespace) -> Shape:
    hosts, each = args.hosts, args.ranks_per_host
    if not 1 <= hosts <= MAX_HOSTS:
        raise ValueError(f"--hosts must be from 1 to {MAX_HOSTS}, not {hosts}")
    most = MAX_HOSTS // hosts
    if not 1 <= each <= most:
        raise ValueError(
            f"with --hosts {hosts}, --ranks-per-host must be from 1 to {most}, not {each}"
        )
    if args.rate == LOOPBACK:
        if args.flow_rate is not None or args.delay is not None:
            raise ValueError("--flow-rate and --delay shape links: give a --rate, such as 1gbit")
        return Shape(hosts, each)
    flow = 0 if args.flow_rate is None else parse_rate(args.flow_rate, "--flow-rate")
    delay = 0.0 if args.delay is None else parse_delay(args.delay)
    return Shape(hosts, each, parse_rate(args.rate), flow, delay)


def parse_rate(text: str, option: str = "--rate") -> int:
    """Bits per second of a rate such as `100mbit` or `2.5gbit`."""
    return round(8 * parse_bandwidth(text, option, ("100kbit", 1e5), ("100gbit", 1e11)))


def parse_delay(text: str) -> float:
    if (seconds := parse_seconds(text, "--delay")) > MAX_DELAY_SECONDS:
        raise ValueError(
            f"--delay must be at most {MAX_DELAY_SECONDS * 1e3:g}ms, not {seconds:g} s"
        )
    return seconds


def search_path() -> str:
    """PATH with this interpreter's folder first, and the folders of `ip` and `tc` last."""
    inherited = os.environ.get("PATH") or os.defpath
    return os.pathsep.join([str(Path(sys.executable).parent), inherited, "/usr/sbin", "/sbin"])


def unshare_command() -> list[str]:
    """The `unshare` call that works for this user. Raises CommandError if there is none."""
    if sys.platform != "linux":
        raise CommandError("network namespaces need Linux: use a Linux virtual machine")
    # Root in a container often lacks CAP_SYS_ADMIN, yet may have it in a user namespace.
    for user in ([], ["--user", "--map-root-user"]):
        command = ["unshare", *user, *_NAMESPACES]
        probe = subprocess.run(
            [*command, "mount", "-n", "-t", "tmpfs", "tmpfs", "/run"],
            env={"PATH": search_path()},
            capture_output=True,
            text=True,
            timeout=30,
        )
        if probe.returncode == 0:
            return command
    raise CommandError(
        f"namespaces are not allowed here ({probe.stderr.strip()}). Run as root, or allow user "
        "namespaces (sysctl user.max_user_namespaces=15000, and on Ubuntu "
        "kernel.apparmor_restrict_unprivileged_userns=0). Start a container with --privileged."
    )


def _supervise(command: list[str], path: str) -> int:
    """Run the testbed until it ends, or until a signal asks for its end."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    # In a session of its own, the terminal's Ctrl-C reaches the job once, through the pipe.
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        bufsize=0,
        env={**os.environ, "PATH": path},
        start_new_session=True,
    )
    assert child.stdin is not None
    try:
        while child.poll() is None:
            if received:
                with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
                    child.stdin.write(bytes(received[:1]))
                    child.wait(timeout=2 * GRACE_SECONDS)
                return 128 + received[0]
            time.sleep(0.1)
        return shell_status(child.returncode)
    finally:
        child.stdin.close()
        end_tree(child)
        for number, handler in previous.items():
            signal.signal(number, handler)
