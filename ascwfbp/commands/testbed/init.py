"""Process 1 of a testbed: builds the network, runs horovodrun, and takes everything down with it.

Arguments: SHAPE as JSON, LAUNCHER, COMMAND... Standard input is a pipe from
`ascwfbp testbed`: a byte on it is a signal for the job, and its end means that nobody is waiting.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from ascwfbp.commands.processes import CommandError
from ascwfbp.commands.testbed import network as network
from ascwfbp.commands.testbed import testbed_host

GRACE_SECONDS = 5.0
_FOLDER = Path("/run/ascwfbp")
_FAILURES = _FOLDER / "failures"
_ON_HOST = [sys.executable, "-I", "-S", testbed_host.__file__]
_MPI_SETTINGS = {
    "plm_rsh_agent": str(_FOLDER / "bin" / "ssh"),
    "plm_rsh_no_tree_spawn": "1",
    "pml": "ob1",
    "btl": "tcp,self",  # Anything else would go around the shaped links.
    "orte_tmpdir_base": str(_FOLDER),
    "mpi_yield_when_idle": "1",  # Open MPI cannot know that the hosts share their cores.
}


def main(arguments: list[str]) -> int:
    if os.getpid() != 1:
        raise CommandError("this module is started by `ascwfbp testbed`, in private namespaces")
    fields, launcher, *command = arguments
    shape = network.Shape(**json.loads(fields))
    network.mount_private("/run")
    network.mount_private("/dev/shm")  # A killed launcher leaves its semaphores there.
    (_FOLDER / "bin").mkdir(parents=True)
    socket.sethostname("switch")
    if shape.bits_per_second:
        network.build(shape, _FOLDER)
    else:
        network.build_loopback(_FOLDER)
    return _watch(_start_horovodrun(shape, launcher, command))


def _start_horovodrun(
    shape: network.Shape, launcher: str, command: list[str]
) -> subprocess.Popen[bytes]:
    loopback, ranks = not shape.bits_per_second, shape.hosts * shape.ranks_per_host
    interface = "lo" if loopback else network.INTERFACE
    slots = ",".join(f"{network.host_name(i)}:{shape.ranks_per_host}" for i in range(shape.hosts))
    # Both launchers reach other hosts through ssh, so ours is all that they need to be told.
    ssh = _FOLDER / "bin" / "ssh"
    ssh.write_text(f'#!/bin/sh\nexec unshare --uts {shlex.join(_ON_HOST)} ssh "$@"\n')
    ssh.chmod(0o755)
    environment = {
        **os.environ,
        **{f"OMPI_MCA_{name}": value for name, value in _MPI_SETTINGS.items()},
        "PATH": f"{ssh.parent}{os.pathsep}{os.environ['PATH']}",
        "OMPI_MCA_oob_tcp_if_include": interface,
        "HOROVOD_GLOO_IFACE": interface,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "MASTER_ADDR": "127.0.0.1" if loopback else network.host_address(0),
        "MASTER_PORT": "29500",
    }
    return subprocess.Popen(
        [
            *("horovodrun", f"--{launcher}", "--disable-cache", "-np", str(ranks)),
            *("-H", f"localhost:{ranks}" if loopback else slots, "--network-interface", interface),
            *(*_ON_HOST, "rank", str(_FAILURES), os.environ["PATH"], *command),
        ],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def _watch(horovodrun: subprocess.Popen[bytes]) -> int:
    """Wait for the job, and return the exit status of the first rank that failed."""
    status = None
    deadline = math.inf
    while status is None and time.monotonic() < deadline:
        if select.select([0], [], [], 0.1)[0]:
            message = os.read(0, 1)
            if not message:
                return 1
            os.killpg(horovodrun.pid, message[0])
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if _FAILURES.exists():  # A launcher can wait for ever on what a failed rank left running.
            deadline = min(deadline, time.monotonic() + 2 * GRACE_SECONDS)
        status = _reap().get(horovodrun.pid)
    failures = _FAILURES.read_text().split() if _FAILURES.exists() else []
    if failures:
        return int(failures[0])
    return 1 if status is None else testbed_host.shell_status(status)


def _reap() -> dict[int, int]:
    """The children that have ended. Process 1 inherits every orphan in the namespace."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (CommandError, OSError, subprocess.TimeoutExpired) as error:
        print(f"ascwfbp testbed: {error}", file=sys.stderr)
        sys.exit(2)
