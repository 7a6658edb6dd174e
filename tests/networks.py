"""Networks that jobs meet on, each with the address that every host should end up listening on."""

from dataclasses import dataclass

from hosts import Host

NO_IPV4_LOOPBACK = ("address del 127.0.0.1/8 dev lo",)


@dataclass
class Network:
    hosts: list[Host]
    variables: dict[str, str]
    addresses: tuple[str, ...] = ()
    error: str = ""


def pair(links, names=(), commands=()):
    """Two like hosts. `{}` stands for 1 on the first, and 2 on the second."""
    return [
        Host(
            {interface: link.replace("{}", n) for interface, link in links.items()},
            names,
            tuple(command.replace("{}", n) for command in commands),
        )
        for n in "12"
    ]


DOCKER = {"docker0": "docker{} 172.17.0.1/16"}
TWO = {"eth0": "lan 10.0.0.{}/24", "ib0": "fast 10.1.0.{}/24"}
IPV6 = {"eth0": "lan fd00::{}/64"}
DUAL = {"eth0": "lan 10.0.0.{}/24 fd00::{}/64"}
LAN, FAST, LAN6 = ("10.0.0.1", "10.0.0.2"), ("10.1.0.1", "10.1.0.2"), ("fd00::1", "fd00::2")
MASTER, MASTER6 = {"MASTER_ADDR": "10.0.0.1"}, {"MASTER_ADDR": "fd00::1"}

NETWORKS = {
    "localhost-on-the-master": Network(
        [
            Host(
                {"eth0": "slow 10.9.0.1/24", "eth1": "lan 10.0.0.1/24"},
                names=("10.0.0.1 host0",),
                variables={"MASTER_ADDR": "localhost"},
                ranks=2,
            ),
            Host({"eth0": "slow 10.9.0.2/24", "eth1": "lan 10.0.0.2/24"}, ("10.0.0.2 host1",)),
        ],
        MASTER,
        LAN,
    ),
    "names-on-loopback-and-unlike-interfaces": Network(
        [
            Host(
                {"wlan0": "home 192.168.1.5/24", "eno1": "lan 10.0.0.1/24"},
                names=("127.0.1.1 host0",),
                commands=("route add default via 192.168.1.1",),
            ),
            Host({"enp3s0": "lan 10.0.0.2/24"}, ("127.0.1.1 host1", "10.0.0.1 host0")),
        ],
        {"MASTER_ADDR": "host0"},
        LAN,
    ),
    "nccl-excludes": Network(
        pair(DOCKER | {"eth0": TWO["eth0"]}, ("10.0.0.1 host0", "10.0.0.2 host1")),
        MASTER | {"NCCL_SOCKET_IFNAME": "^docker0,lo"},
        LAN,
    ),
    "nccl-gives-a-prefix": Network(pair(TWO), MASTER | {"NCCL_SOCKET_IFNAME": "ib"}, FAST),
    "nccl-names-what-leads-nowhere": Network(
        pair(DOCKER | TWO | {"ib0": "apart{} 10.1.0.{}/24"}, ("10.0.0.1 host0", "10.0.0.2 host1")),
        MASTER | {"NCCL_SOCKET_IFNAME": "=lo,docker0,ib0"},
        LAN,
    ),
    "gloo-names-another-network": Network(pair(TWO), MASTER | {"GLOO_SOCKET_IFNAME": "ib0"}, FAST),
    "gloo-names-a-second-card-on-one-network": Network(
        pair({"eth0": "lan 10.0.0.{}/24", "eth1": "lan 10.0.0.1{}/24"}),
        MASTER | {"GLOO_SOCKET_IFNAME": "eth1"},
        ("10.0.0.11", "10.0.0.12"),
    ),
    "gloo-names-what-leads-nowhere": Network(
        pair(DOCKER | TWO),
        MASTER | {"GLOO_SOCKET_IFNAME": "docker0"},
        error=r"172\.17\.0\.1 failed for rank 1\. .* may use docker0 .* Set interface=",
    ),
    "only-the-hosts-names-are-routed": Network(
        [
            Host(
                {"eth0": "a 10.1.0.1/24", "eth1": "b 10.2.0.1/24"},
                ("10.7.0.1 host0",),
                (
                    "address add 10.7.0.1/32 dev lo",
                    "route add 10.7.0.2 via 10.1.0.2",
                    "route add 10.7.0.3 via 10.2.0.2",
                ),
            ),
            *(
                Host(
                    {"eth0": f"{spoke} 10.{n}.0.2/24", "eth1": f"c 10.3.0.{n}/24"},
                    (f"10.7.0.{n + 1} host{n}",),
                    (
                        f"address add 10.7.0.{n + 1}/32 dev lo",
                        f"route add 10.7.0.1 via 10.{n}.0.1",
                        f"route add 10.7.0.{4 - n} via 10.3.0.{3 - n}",
                    ),
                )
                for n, spoke in ((1, "a"), (2, "b"))
            ),
        ],
        {"MASTER_ADDR": "10.7.0.1"},
        ("10.7.0.1", "10.7.0.2", "10.7.0.3"),
    ),
    "ipv6-only": Network(
        pair(IPV6, ("fd00::1 host0", "fd00::2 host1"), NO_IPV4_LOOPBACK),
        {"MASTER_ADDR": "host0"},
        LAN6,
    ),
    "ipv6-only-and-named": Network(pair(IPV6), MASTER6 | {"GLOO_SOCKET_IFNAME": "eth0"}, LAN6),
    "dual-stack-by-ipv4": Network(pair(DUAL), MASTER, LAN),
    "dual-stack-by-ipv6": Network(pair(DUAL), MASTER6, LAN6),
    "dual-stack-beside-ipv6-only": Network(
        [pair(DUAL)[0], pair(IPV6)[1]], MASTER6 | {"GLOO_SOCKET_IFNAME": "eth0"}, LAN6
    ),
    "one-host-by-its-address": Network(
        [Host({"eth0": "lan 10.0.0.1/24"}, ranks=2)],
        MASTER | {"NCCL_SOCKET_IFNAME": "eth0"},
        ("127.0.0.1",),
    ),
    "one-host-without-ipv4": Network(
        [Host({"eth0": "lan fd00::1/64"}, ("fd00::1 host0",), NO_IPV4_LOOPBACK, ranks=2)],
        MASTER6,
        ("::1",),
    ),
}
