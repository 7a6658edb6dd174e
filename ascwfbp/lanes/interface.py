"""The network interface that a job's lanes listen on."""

from __future__ import annotations

import os
import socket
from pathlib import Path

import psutil

HINTS = ("HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOCAL_AND_WORLD_SIZES = (
    ("HOROVOD_LOCAL_SIZE", "HOROVOD_SIZE"),
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
)
LOOPBACK = "127.0.0.1"


def find_interface(name: str | None) -> tuple[str, str]:
    """An interface's name and IPv4 address: the one asked for, else the launcher's choice."""
    addresses = {
        interface: next(entry.address for entry in entries if entry.family == socket.AF_INET)
        for interface, entries in psutil.net_if_addrs().items()
        if any(entry.family == socket.AF_INET for entry in entries)
    }
    if name is None:
        hinted = [part for hint in HINTS for part in os.environ.get(hint, "").split(",")]
        name = next((part for part in hinted if part in addresses), None) or _guess(addresses)
    if name not in addresses:
        known = ", ".join(f"{interface} ({address})" for interface, address in addresses.items())
        raise ValueError(
            f"{socket.gethostname()} has no interface {name!r} with an IPv4 address. "
            f"Set interface= to one of {known}."
        )
    return name, addresses[name]


def _guess(addresses: dict[str, str]) -> str:
    names = {address: name for name, address in addresses.items()}
    sizes = [(os.environ.get(here), os.environ.get(total)) for here, total in LOCAL_AND_WORLD_SIZES]
    one_host = any(here is not None and here == total for here, total in sizes)
    master = os.environ.get("MASTER_ADDR")
    if one_host or master in ("localhost", LOOPBACK):
        return names[LOOPBACK]
    for host in filter(None, (master, socket.gethostname())):
        address = _source_address(host)
        if address in names and not address.startswith("127."):
            return names[address]
    routes = Path("/proc/net/route")
    for line in routes.read_text().splitlines() if routes.exists() else ():
        interface, destination, *_ = line.split()
        if destination == "00000000" and interface in addresses:
            return interface
    return next((name for name in addresses if addresses[name] != LOOPBACK), names[LOOPBACK])


def _source_address(host: str) -> str:
    """The address that this machine would use to reach a host. No packet is sent."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return ""
