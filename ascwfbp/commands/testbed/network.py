"""The testbed's network: one namespace for each host, on shaped links to a bridge."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ascwfbp.commands.processes import CommandError
from ascwfbp.commands.testbed.wire import start_wire

MAX_HOSTS = 64
LOOPBACK = "loopback"  # In place of a rate: all ranks on one host, unshaped.
# The bridge has this name too, since horovodrun wants one name for itself and for all hosts.
INTERFACE = "eth0"
_SWITCH_ADDRESS = "10.77.0.254"
# With a smaller burst the kernel has to cut up each 64 KiB packet, and the CPU becomes the limit.
MIN_BURST_BYTES = 128 * 1024
_WIRE = "wire"
_PORT_CLASSES = 32  # Flows that are in the same class by both of their ports share one cap.


@dataclass(frozen=True)
class Shape:
    """Without a rate, all ranks are on one host. Without a flow's, a flow may fill its link."""

    hosts: int
    ranks_per_host: int = 1
    bits_per_second: int = 0
    flow_bits_per_second: int = 0
    delay_seconds: float = 0.0


def host_name(index: int) -> str:
    return f"host{index}"


def host_address(index: int) -> str:
    return f"10.77.0.{index + 1}"


def build_loopback(folder: Path) -> None:
    """One host with nothing but its loopback, in the current namespaces, which must be private."""
    _call("ip link set lo up")
    names = ["127.0.0.1 localhost switch", "::ffff:127.0.0.1 localhost-mapped"]
    _name_hosts(names, folder)


def build(shape: Shape, folder: Path) -> None:
    """Make the bridge in the current namespaces, which must be private, and attach the hosts."""
    _call("ip link set lo up")
    _call("ip netns attach switch 1")
    _call(f"ip link add {INTERFACE} type bridge")
    _raise_interface("ip", _SWITCH_ADDRESS)
    names = ["127.0.0.1 localhost", f"{_SWITCH_ADDRESS} switch"]
    for index in range(shape.hosts):
        host, port = host_name(index), f"port{index}"
        _call(f"ip netns add {host}")
        _call(f"ip link add {port} type veth peer name {INTERFACE} netns {host}")
        _call(f"ip link set {port} master {INTERFACE} up")
        _call(f"ip -n {host} link set lo up")
        _raise_interface(f"ip -n {host}", host_address(index))
        names.append(f"{host_address(index)} {host}")
        # torch's store looks up its clients in this form, and warns if they have no name.
        names.append(f"::ffff:{host_address(index)} {host}-mapped")
    set_rate(shape.hosts, shape.bits_per_second)
    if shape.flow_bits_per_second:
        rules = "\n".join(_flow_caps(shape.flow_bits_per_second))
        for index in range(shape.hosts):
            _call(f"tc -n {host_name(index)} -batch -", rules, "sch_htb cls_u32")
    if shape.delay_seconds:
        _delay(shape)
    _name_hosts(names, folder)


def set_rate(hosts: int, bits_per_second: int) -> None:
    """Shape every link. Any process inside the testbed may call this, while the links are idle."""
    shaping = f"root handle 1: tbf {_bucket(bits_per_second)} latency 100ms"
    for index in range(hosts):
        # Both ends, or several senders could deliver to one host faster than its link.
        _call(f"tc -n switch qdisc replace dev port{index} {shaping}")
        _call(f"tc -n {host_name(index)} qdisc replace dev {INTERFACE} {shaping}")


def _bucket(bits_per_second: int) -> str:
    return f"rate {bits_per_second}bit burst {_burst_bytes(bits_per_second)}"


def _burst_bytes(bits_per_second: int) -> int:
    return max(MIN_BURST_BYTES, bits_per_second // 8 // 1000)


def _flow_caps(bits_per_second: int) -> Iterator[str]:
    """Under the link's limit, a class for each pair of ports, by the five bits above their last.

    Linux gives out odd ports to listeners and even ones to callers.
    """
    device, count = f"dev {INTERFACE}", _PORT_CLASSES
    rule = f"filter add {device} parent 2: prio 1 protocol ip"
    cap = f"{_bucket(bits_per_second)} cburst {_burst_bytes(bits_per_second)} quantum 65536"
    mask, by_port = 2 * (count - 1), "match u32 0 0 hashkey at 20 mask"
    yield f"qdisc add {device} parent 1:1 handle 2: htb"
    yield f"{rule} handle 100: u32 divisor {count}"
    yield f"{rule} u32 {by_port} {mask << 16:#x} link 100:"
    for source in range(count):
        table = f"{0x200 + source:x}:"
        yield f"{rule} handle {table} u32 divisor {count}"
        yield f"{rule} u32 ht 100:{source:x}: {by_port} {mask:#x} link {table}"
        for target in range(count):
            name = f"2:{1 + source * count + target:x}"
            yield f"class add {device} parent 2: classid {name} htb {cap}"
            yield f"{rule} u32 ht {table}{target:x}: match u32 0 0 flowid {name}"


def _delay(shape: Shape) -> None:
    """IP packets enter the bridge through the wire, so it learns the hosts from ARP, for good."""
    start_wire(_WIRE, shape.delay_seconds)
    _call(f"ip link set {INTERFACE} type bridge ageing_time 100000000")
    _call(f"ip link set {_WIRE} addrgenmode none", check=False)
    _call(f"ip link set {_WIRE} master {INTERFACE} txqueuelen 10000")
    _call(f"ip link set {_WIRE} type bridge_slave learning off flood off")
    _call(f"ip link set {_WIRE} up")
    detour = f"protocol ip u32 match u32 0 0 action mirred egress redirect dev {_WIRE}"
    for index in range(shape.hosts):
        port = f"dev port{index}"
        rules = f"qdisc add {port} ingress\nfilter add {port} parent ffff: {detour}"
        _call("tc -batch -", rules, "sch_ingress cls_u32 act_mirred")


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


def _call(
    command: str, lines: str = "", modules: str = "veth bridge sch_tbf", check: bool = True
) -> None:
    done = subprocess.run(command.split(), input=lines, capture_output=True, text=True, timeout=30)
    if check and done.returncode != 0:
        raise CommandError(
            f"`{command}` failed ({done.stderr.strip()}). The testbed needs some of the kernel's "
            f"modules: load them with `sudo modprobe -a {modules}`."
        )
