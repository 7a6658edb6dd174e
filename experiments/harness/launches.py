"""The commands that start ranks: on the testbed, or on a cluster's hosts over ssh."""

from __future__ import annotations

import re
import shutil
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from ascwfbp.commands.testbed.command import search_path
from ascwfbp.commands.testbed.network import LOOPBACK
from experiments.harness.cluster import Launch
from experiments.harness.links import conditions
from experiments.harness.trials import Cell

MAX_RANKS = 512  # The driver selects on a socket for each, under two launchers.
# horovodrun pastes these names into shell commands.
_HOST = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*)(?:\s+slots=([1-9]\d{0,3}))?")
_PLAIN_WORD = re.compile(r"[\w./@+-]+")


def testbed_command(hosts: int, rate: str, launcher: str = "gloo", *more: str) -> list[str]:
    options = ["--hosts", str(hosts), "--rate", rate, "--launcher", launcher, *more]
    return [sys.executable, "-m", "ascwfbp", "testbed", *options, "--"]


def on_testbed(cell: Cell, launcher: str) -> Launch:
    """With no option that the cell can do without, so that an earlier commit's testbed runs it."""
    rate = f"{cell.bits_per_second}bit" if cell.bits_per_second else LOOPBACK
    each = cell.ranks // cell.hosts
    values = (each if each > 1 else None, *conditions(cell.link))
    options = zip(("--ranks-per-host", "--flow-rate", "--delay"), values, strict=True)
    more = [f"{name}={value}" for name, value in options if value]
    return Launch(testbed_command(cell.hosts, rate, launcher, *more), cell.ranks)


def read_hostfile(path: Path) -> dict[str, int]:
    """The slots of each host."""
    slots: dict[str, int] = {}
    for number, line in enumerate(path.read_text(errors="replace").splitlines(), start=1):
        if text := line.partition("#")[0].strip():
            match = _HOST.fullmatch(text)
            if not match or match[1] in slots:
                raise ValueError(
                    f"line {number} of {path} is {text[:60]!r}. "
                    "Name each host once, as in: node1 slots=4"
                )
            slots[match[1]] = int(match[2] or 1)
    if not 2 <= sum(slots.values()) <= MAX_RANKS:
        raise ValueError(f"{path} has {sum(slots.values())} slot(s). Give 2 to {MAX_RANKS}")
    return slots


@dataclass(frozen=True)
class Hosts:
    """A real cluster. Its hosts need this checkout and this Python at the same paths as here."""

    slots: dict[str, int]
    interface: str | None = None
    ssh_port: int | None = None
    ssh_key: str | None = None

    @property
    def spec(self) -> str:
        return ",".join(f"{host}:{count}" for host, count in self.slots.items())

    def launch(self, cell: Cell, launcher: str) -> Launch:
        if not shutil.which("horovodrun", path=search_path()):
            raise ValueError("horovodrun was not found: run `ascwfbp install-horovod`")
        interface, address = self._find_interface()
        command = ["horovodrun", f"--{launcher}", "--disable-cache", "-np", str(cell.ranks)]
        command += ["-H", self.spec, "--network-interface", interface]
        if self.ssh_port:
            command += ["--ssh-port", str(self.ssh_port)]
        if self.ssh_key:
            key = str(Path(self.ssh_key).resolve())
            if not _PLAIN_WORD.fullmatch(key):
                raise ValueError(f"horovodrun cannot quote {key!r}. Move the key to a plain path")
            command += ["--ssh-identity-file", key]
        first = _resolve(next(iter(self.slots)))
        # A host's own name often resolves to a loopback address, which the others cannot reach.
        master = address if first.startswith("127.") else first
        return Launch(
            command, cell.ranks, address, {"MASTER_ADDR": master, "GLOO_SOCKET_IFNAME": interface}
        )

    def rate(self) -> str:
        """The speed that this machine's interface reports."""
        interface = self._find_interface()[0]
        if (megabits := psutil.net_if_stats()[interface].speed) <= 0:
            raise ValueError(f"{interface} reports no speed. State it, as in --rates 10gbit")
        return f"{megabits / 1000:g}gbit"

    def _find_interface(self) -> tuple[str, str]:
        """The interface that was asked for, or else the one that leads to the hosts."""
        addresses = {
            name: entry.address
            for name, entries in psutil.net_if_addrs().items()
            for entry in reversed(entries)
            if entry.family == socket.AF_INET
        }
        name = self.interface
        if name is None:
            from ascwfbp.lanes.interface import source_address  # Its package loads torch.

            sources = [source_address(_resolve(host)) for host in self.slots]
            source = next((found for found in sources if not found.startswith("127.")), "127.0.0.1")
            name = next((name for name in addresses if addresses[name] == source), None)
        if name is None or name not in addresses:
            raise ValueError(
                f"found no interface {'to the hosts' if name is None else repr(name)}. "
                f"Set --interface to one of {', '.join(addresses)}"
            )
        return name, addresses[name]


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise ValueError(f"the hostfile names {host}, which has no address. Correct it") from None
