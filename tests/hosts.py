"""Hosts in private namespaces, which the kernel removes with their first process.

`hosts.py HOST COMMAND...` runs a shell command on one of them, as ssh would.
"""

import ctypes
import os
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

MOUNT, NAME, NETWORK = 0x20000, 0x4000000, 0x40000000  # Linux's CLONE_NEW* flags.


@dataclass
class Host:
    """`links` gives each interface its network, then its addresses, as in "lan 10.0.0.1/24"."""

    links: dict[str, str]
    names: tuple[str, ...] = ()  # Lines of its /etc/hosts.
    commands: tuple[str, ...] = ()  # For `ip`, once the links are up.
    variables: dict[str, str] = field(default_factory=dict)
    ranks: int = 1


def build(hosts):
    """Make host0, host1... and a bridge for each network. Only inside private namespaces."""
    _libc("unshare", MOUNT | NETWORK)
    _mount("-t", "tmpfs", "tmpfs", "/run")
    networks = {link.split()[0] for host in hosts for link in host.links.values()}
    _ip([f"link add name {network} up type bridge" for network in networks])
    for index, host in enumerate(hosts):
        name = f"host{index}"
        outside, inside = [f"netns add {name}"], ["link set lo up"]
        for interface, link in host.links.items():
            network, *addresses = link.split()
            port = f"{index}{interface}"
            outside.append(f"link add {port} type veth peer name {interface} netns {name}")
            outside.append(f"link set {port} master {network} up")
            for address in addresses:
                inside.append(f"address add {address} dev {interface}{' nodad' * (':' in address)}")
            inside.append(f"link set {interface} up")
        _ip(outside)
        _ip([*inside, *host.commands], "-n", name)
        names = ["127.0.0.1 localhost", "::1 localhost", *host.names]
        Path(f"/run/{name}.hosts").write_text("\n".join(names) + "\n")
    Path("/run/nsswitch.conf").write_text("hosts: files\n")  # There is no name server to wait for.


def enter(name):
    """Move this process to a host."""
    with open(f"/run/netns/{name}") as namespace:
        _libc("setns", namespace.fileno(), NETWORK)
    _libc("unshare", MOUNT | NAME)
    socket.sethostname(name)
    _mount("--bind", f"/run/{name}.hosts", "/etc/hosts")
    _mount("--bind", "/run/nsswitch.conf", "/etc/nsswitch.conf")
    _mount("-t", "sysfs", "sysfs", "/sys")  # MPICH looks for the interfaces there.


def _mount(*arguments):
    subprocess.run(["mount", "-n", *arguments], check=True, timeout=30)


def _ip(lines, *options):
    text = "\n".join(lines) + "\n"
    subprocess.run(["ip", *options, "-batch", "-"], input=text, text=True, check=True, timeout=30)


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), function)


if __name__ == "__main__":
    host, *words = sys.argv[2:] if sys.argv[1] == "-x" else sys.argv[1:]  # MPICH passes -x.
    enter(host)
    os.execv("/bin/sh", ["/bin/sh", "-c", " ".join(words)])
