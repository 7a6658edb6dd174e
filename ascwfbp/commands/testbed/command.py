"""`ascwfbp testbed`: run a command under horovodrun on rate-limited hosts on this machine.

This process changes nothing on the machine. It starts `testbed_init` as process 1 of new mount,
network and process namespaces, and holds a pipe to it. However this process ends, the pipe closes,
process 1 exits, and the kernel removes every process, link and mount of the testbed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from ascwfbp.commands.processes import CommandError, end_tree
from ascwfbp.commands.testbed.init import GRACE_SECONDS
from ascwfbp.commands.testbed.network import LOOPBACK, MAX_HOSTS
from ascwfbp.commands.testbed.testbed_host import shell_status
from ascwfbp.commands.units import parse_bandwidth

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
    parser.usage = "%(prog)s [--hosts N] [--rate RATE] [--launcher {gloo,mpi}] -- COMMAND ..."
    parser.add_argument("--hosts", type=int, default=2, help="hosts, one rank each (default: 2)")
    parser.add_argument(
        "--rate",
        default="1gbit",
        help="each host's link in each direction, or loopback for one host (default: 1gbit)",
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
    if not 1 <= args.hosts <= MAX_HOSTS:
        raise ValueError(f"--hosts must be from 1 to {MAX_HOSTS}, not {args.hosts}")
    rate = LOOPBACK if args.rate == LOOPBACK else str(parse_rate(args.rate))
    path = search_path()
    for tool, fix in _FIXES.items():
        if (tool != "mpirun" or args.launcher == "mpi") and not shutil.which(tool, path=path):
            raise CommandError(f"{tool} was not found: {fix}")
    if not shutil.which(command[0], path=path):
        raise CommandError(f"{command[0]} was not found, or is not executable")

    init = [sys.executable, "-m", "ascwfbp.commands.testbed.init"]
    settings = [str(args.hosts), rate, args.launcher]
    return _supervise([*unshare_command(), *init, *settings, *command], path)


def parse_rate(text: str) -> int:
    """Bits per second of a rate such as `100mbit` or `2.5gbit`."""
    bits_per_second = 8 * parse_bandwidth(text, "--rate")
    if not 10**5 <= bits_per_second <= 10**11:
        raise ValueError(f"--rate must be from 100kbit to 100gbit, not {text}")
    return round(bits_per_second)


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
