"""Ranks that stay up and answer one request after another, since a launch costs seconds."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ascwfbp.commands.processes import CommandError, end_tree
from ascwfbp.commands.testbed.command import search_path
from experiments.harness.environment import ROOT
from experiments.harness.trials import Settings, TrialError

LAUNCH_SECONDS, REQUEST_SECONDS, GREETING_SECONDS = 180, 900, 5


@dataclass(frozen=True)
class Launch:
    """How to start ranks. They call back on `address`, or without one on a Unix socket."""

    command: Sequence[str]
    ranks: int
    address: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    code: Path = ROOT  # The folder that the ranks import from.
    worker: str = "experiments.harness.rank.worker"


class Cluster:
    def __init__(self, launch: Launch, settings: Settings) -> None:
        token = secrets.token_hex(16)  # Tells our ranks from anything else that finds the port.
        with contextlib.ExitStack() as stack:
            server, address = _listen(launch, stack)
            self._launcher = subprocess.Popen(
                [*launch.command, sys.executable, "-m", launch.worker, address],
                cwd=launch.code,
                env=os.environ
                | launch.environment
                | {"PATH": search_path(), "EXPERIMENTS_TOKEN": token},
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is for the tables.
                start_new_session=True,  # Ctrl-C is for the driver, which then ends the ranks.
            )
            stack.callback(self._end_launcher)
            try:
                self._ranks = self._admit(server, launch.ranks, token, stack)
                server.close()
                greetings = self.ask("hello", "the launch")
                self.machines = [greeting["machine"] for greeting in greetings]
                _check_gpus(self.machines, settings)
                self.ask(
                    "start", "the launch", port=greetings[0]["port"], settings=asdict(settings)
                )
            except TrialError as error:
                raise CommandError(str(error)) from None
            self.close = stack.pop_all().close

    def ask(self, request: str, what: str, **arguments: Any) -> list[Any]:
        """Every rank's answer to a request, which is one of `Worker`'s methods."""
        deadline = time.monotonic() + REQUEST_SECONDS
        answers = {}
        try:
            for rank in self._ranks:
                rank.sendall(json.dumps([request, arguments]).encode() + b"\n")
            while waiting := [rank for rank in self._ranks if rank not in answers]:
                for rank in self._wait_for(waiting, deadline, what):
                    with rank.makefile() as lines:
                        answers[rank] = json.loads(lines.readline())
        except (OSError, ValueError):
            raise TrialError(f"a rank ended during {what}") from None
        return [answers[rank] for rank in self._ranks]

    def _admit(
        self, server: socket.socket, count: int, token: str, stack: contextlib.ExitStack
    ) -> list[socket.socket]:
        ranks: dict[int, socket.socket] = {}
        deadline = time.monotonic() + LAUNCH_SECONDS
        while len(ranks) < count:
            self._wait_for([server], deadline, "the launch")
            caller = stack.enter_context(server.accept()[0])
            caller.settimeout(GREETING_SECONDS)
            with contextlib.suppress(OSError, ValueError), caller.makefile("rb") as lines:
                said, rank = lines.readline(100).split()
                if secrets.compare_digest(said, token.encode()):
                    ranks[int(rank)] = caller
                    caller.settimeout(LAUNCH_SECONDS)
            if caller not in ranks.values():
                caller.close()
        return [ranks[rank] for rank in range(count)]

    def _wait_for(
        self, sources: list[socket.socket], deadline: float, what: str
    ) -> list[socket.socket]:
        while time.monotonic() < deadline:
            if readable := select.select(sources, [], [], 1.0)[0]:
                return readable
            if (status := self._launcher.poll()) is not None:
                raise TrialError(f"the launcher ended with status {status} during {what}")
        raise TrialError(f"{what} took too long")

    def _end_launcher(self) -> None:
        """Idle ranks leave when their sockets close, and a failed one gets time to say why."""
        try:
            for _ in range(2):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._launcher.wait(timeout=8)
                self._launcher.terminate()
        finally:
            end_tree(self._launcher)


def _listen(launch: Launch, stack: contextlib.ExitStack) -> tuple[socket.socket, str]:
    if launch.address is not None:
        server = stack.enter_context(socket.create_server((launch.address, 0), backlog=4096))
        return server, f"{launch.address}:{server.getsockname()[1]}"
    # A socket in the file system reaches every network namespace, and uses no shaped link.
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="experiments-"))
    server = stack.enter_context(socket.socket(socket.AF_UNIX))
    server.bind(f"{folder}/driver")
    server.listen(launch.ranks)
    return server, f"{folder}/driver"


def _check_gpus(machines: list[dict[str, Any]], settings: Settings) -> None:
    for machine in machines if settings.device == "cuda" else []:
        ranks = sum(other["host"] == machine["host"] for other in machines)
        if len(machine["gpus"]) < ranks:
            raise TrialError(
                f"{machine['host']} has {len(machine['gpus'])} GPU(s) for {ranks} rank(s). "
                "Give it fewer slots, or use --device cpu"
            )
