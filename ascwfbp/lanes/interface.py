"""The addresses that this host's lanes may listen on, and which of them it would rather use."""

from __future__ import annotations

import ipaddress
import os
import socket
from pathlib import Path

import psutil

from ascwfbp.base.deadlines import within

NAMING_VARIABLES = ("HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME")
LOOKUP_SECONDS = 2.0


def allowed_addresses(name: str | None) -> dict[str, str]:
    """Addresses, each with its interface: the one asked for, else those named, else all."""
    found = _addresses()
    if name is not None and name not in found.values():
        raise ValueError(
            f"{socket.gethostname()} has no interface {name!r} with an IP address. "
            f"Set interface= to one of {describe(found)}."
        )
    names = [name] if name is not None else _named()
    chosen = {address: at for wanted in names for address, at in found.items() if at == wanted}
    links = psutil.net_if_stats()
    running = {address: at for address, at in found.items() if at not in links or links[at].isup}
    return chosen or running


def by_preference(allowed: dict[str, str], masters: list[str]) -> list[str]:
    """The addresses that another host might reach, best first. `masters` are MASTER_ADDR's."""
    named, defaults = _named(), _default_routes()
    liked = [*masters, *map(source_address, masters), *look_up(socket.gethostname())]

    def order(address: str) -> tuple[int, bool, int, bool]:
        name = allowed[address]
        return (
            named.index(name) if name in named else len(named),
            not suits_nccl(name),
            liked.index(address) if address in liked else len(liked),
            name not in defaults,
        )

    return sorted((address for address in allowed if not is_loopback(address)), key=order)


def suits_nccl(name: str) -> bool:
    """NCCL's rule: a list of prefixes, whole names after `=`, and all but these after `^`."""
    pattern = os.environ.get("NCCL_SOCKET_IFNAME", "")
    excluding, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    entries = [entry for part in pattern.split(",") if (entry := part.partition(":")[0])]
    listed = any(name == entry if exact else name.startswith(entry) for entry in entries)
    return (listed or not entries) != excluding


def look_up(host: str) -> list[str]:
    """A name's addresses, or none if the name service fails or is slow."""
    if not host:
        return []
    try:
        found = within(LOOKUP_SECONDS, lambda: socket.getaddrinfo(host, 0, 0, socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in found]


def source_address(address: str) -> str:
    """The address that this host would use to reach another. No packet is sent."""
    try:
        with socket.socket(family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return ""


def host_identity() -> str:
    """Alike for processes that share a loopback interface. Containers may share a name alone."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot[:13]} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def describe(addresses: dict[str, str]) -> str:
    return ", ".join(f"{name} ({address})" for address, name in addresses.items()) or "none"


def _addresses() -> dict[str, str]:
    """IPv4 first. A link-local IPv6 address, which ends in %name, means nothing to other hosts."""
    interfaces = psutil.net_if_addrs()
    return {
        entry.address: name
        for wanted in (socket.AF_INET, socket.AF_INET6)
        for name, entries in interfaces.items()
        for entry in entries
        if entry.family == wanted and "%" not in entry.address
    }


def _named() -> list[str]:
    return [name for at in NAMING_VARIABLES for name in os.environ.get(at, "").split(",") if name]


def _default_routes() -> set[str]:
    names = set()
    for table, name, prefix in (("route", 0, 7), ("ipv6_route", -1, 1)):  # The columns.
        path = Path("/proc/net", table)
        rows = map(str.split, path.read_text().splitlines() if path.exists() else ())
        names |= {row[name] for row in rows if not row[prefix].strip("0")}
    return names - {"lo"}  # IPv6 lists its "unreachable" route there.
