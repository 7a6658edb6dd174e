"""The testbed's network: one namespace for each host, on shaped links to a bridge."""

from __future__ import annotations

import subprocess
from pathlib import Path

from ascwfbp.commands.processes import CommandError

MAX_HOSTS = 64
LOOPBACK = "loopback"  # In place of a rate: all ranks on one host, unshaped.
# The bridge has this name too, since horovodrun wants one name for itself and for all hosts.
INTERFACE = "eth0"
_SWITCH_ADDRESS = "10.77.0.254"
# With a smaller burst the kernel has to cut up each 64 KiB packet, and the CPU becomes the limit.
MIN_BURST_BYTES = 128 * 1024


def host_name(index: int) -> str:
    return f"host{index}"


def host_address(index: int) -> str:
    return f"10.77.0.{index + 1}"


def build_loopback(folder: Path) -> None:
    """One host with nothing but its loopback, in the current namespaces, which must be private."""
    _call("ip link set lo up")
    names = ["127.0.0.1 localhost switch", "::ffff:127.0.0.1 localhost-mapped"]
    _name_hosts(names, folder)


def build(hosts: int, bits_per_second: int, folder: Path) -> None:
    """Make the bridge in the current namespaces, which must be private, and attach the hosts."""
    _call("ip link set lo up")
    _call("ip netns attach switch 1")
    _call(f"ip link add {INTERFACE} type bridge")
    _raise_interface("ip", _SWITCH_ADDRESS)
    names = ["127.0.0.1 localhost", f"{_SWITCH_ADDRESS} switch"]
    for index in range(hosts):
        host, port = host_name(index), f"port{index}"
        _call(f"ip netns add {host}")
        _call(f"ip link add {port} type veth peer name {INTERFACE} netns {host}")
        _call(f"ip link set {port} master {INTERFACE} up")
        _call(f"ip -n {host} link set lo up")
        _raise_interface(f"ip -n {host}", host_address(index))
        names.append(f"{host_address(index)} {host}")
        # torch's store looks up its clients in this form, and warns if they have no name.
        names.append(f"::ffff:{host_address(index)} {host}-mapped")
    set_rate(hosts, bits_per_second)
    _name_hosts(names, folder)


def set_rate(hosts: int, bits_per_second: int) -> None:
    """Shape every link. Any process inside the testbed may call this, while the links are idle."""
    burst_bytes = max(MIN_BURST_BYTES, bits_per_second // 8 // 1000)
    shaping = f"root tbf rate {bits_per_second}bit burst {burst_bytes} latency 100ms"
    for index in range(hosts):
        # Both ends, or several senders could deliver to one host faster than its link.
        _call(f"tc -n switch qdisc replace dev port{index} {shaping}")
        _call(f"tc -n {host_name(index)} qdisc replace dev {INTERFACE} {shaping}")


def _name_hosts(names: list[str], folder: Path) -> None:
    (folder / "hosts").write_text("\n".join(names) + "\n")
    _call(f"mount -n --bind {folder / 'hosts'} /etc/hosts")


def mount_private(folder: str) -> None:
    """Cover a folder with an empty one in memory, which goes when the mount namespace does."""
    _call(f"mount -n -t tmpfs tmpfs {folder}")


def _raise_interface(ip: str, address: str) -> None:
    # Without a link-local IPv6 address, which a library could pick before it is usable.
    _call(f"{ip} link set {INTERFACE} addrgenmode none", check=False)
    _call(f"{ip} address add {address}/24 dev {INTERFACE}")
    _call(f"{ip} link set {INTERFACE} up")


def _call(command: str, check: bool = True) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
    if check and done.returncode != 0:
        raise CommandError(
            f"`{command}` failed ({done.stderr.strip()}). The testbed needs the kernel's veth, "
            "bridge and sch_tbf modules: load them with `sudo modprobe -a veth bridge sch_tbf`."
        )
