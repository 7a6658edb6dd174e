"""What runs on a testbed's host. It is run by path, with only the standard library.

`ssh [OPTIONS] HOST [OPTIONS] COMMAND...` stands in for ssh.
`rank FAILURES PATH COMMAND...` runs a rank.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def shell_status(returncode: int) -> int:
    """A child's return code as a shell reports it: 128 + N after signal N."""
    return returncode if returncode >= 0 else 128 - returncode


def enter_host(arguments: list[str]) -> NoReturn:
    """Become a shell on the host. The caller has given this process a host name of its own."""
    host, *rest = _skip_options(arguments)
    command = " ".join(_skip_options(rest))
    socket.sethostname(host)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execvp("ip", ["ip", "netns", "exec", host, "/bin/sh", "-c", command])


def _skip_options(arguments: list[str]) -> list[str]:
    while arguments[0].startswith("-"):
        arguments = arguments[2 if arguments[0] in ("-o", "-p", "-i") else 1 :]
    return arguments


def torchruns_variables() -> dict[str, str]:
    """Under `horovodrun --gloo`, those that a script for torchrun reads."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    found = {name: os.environ.get(f"HOROVOD_{name.replace('WORLD_', '')}") for name in names}
    return {name: value for name, value in found.items() if value is not None}


def run_rank(failures: str, path: str, command: list[str]) -> int:
    """Run the command and note a failure, whose status `horovodrun --gloo` would turn into 1."""
    environment = {**os.environ, **torchruns_variables(), "PATH": path}
    try:
        child = subprocess.Popen(command, env=environment, start_new_session=True)
        _forward_termination(child.pid)
        status = shell_status(child.wait())
    except OSError as error:
        print(f"ascwfbp testbed: {error}", file=sys.stderr)
        status = 126
    if status != 0:
        with open(failures, "a") as file:
            file.write(f"{status}\n")
    return status


def _forward_termination(group: int) -> None:
    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)

    signal.signal(signal.SIGTERM, forward)
    # To stop a rank, `horovodrun --gloo` only ends its ssh, which here is the parent shell.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


if __name__ == "__main__":
    if sys.argv[1] == "ssh":
        enter_host(sys.argv[2:])
    sys.exit(run_rank(sys.argv[2], sys.argv[3], sys.argv[4:]))
