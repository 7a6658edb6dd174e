"""What a cell's network allows, and the bounds that follow from it."""

from __future__ import annotations

from dataclasses import replace

from ascwfbp import solver
from ascwfbp.solver import Gradient, Network, Workload
from ascwfbp.solver.schedule import NARROW
from ascwfbp.solver.wire import as_coded
from experiments.harness.trials import Cell, Peer, Settings

BALANCED = "balanced"
# In place of a rate: the one at which whole gradients take this share of the compute time.
WIRE_SHARES = {"tenfold": 10.0, "fourfold": 4.0, "twice": 2.0, BALANCED: 1.0, "half": 0.5}
MESSAGE_BYTES = tuple(4096 * 4**power for power in range(6))
AT_ONCE = (1, 2, 4)
# An Ethernet frame of 1514 bytes carries 1448 bytes of a TCP stream.
FRAMING = 1514 / 1448
# The ASC-WFBP paper's cluster.
PAPER_RANKS, PAPER_BITS_PER_SECOND = 32, 10**10
PAPER_LATENCY_SECONDS, PAPER_SECONDS_PER_BYTE, PAPER_CONTENTION = 1.369e-3, 1.657e-9, 1.5


def conditions(link: str) -> tuple[str | None, str | None]:
    """The cap on a flow and the delay, in a link such as `1gbit+250mbit+2ms`, if it has them."""
    extras = link.split("+")[1:]
    caps, delays = ([e for e in extras if e.endswith("bit") == is_cap] for is_cap in (True, False))
    if len(caps) > 1 or len(delays) > 1:
        raise ValueError(
            f"a link has a rate, a flow's cap and a delay, as in 1gbit+250mbit+2ms, not {link}"
        )
    return next(iter(caps), None), next(iter(delays), None)


def network_of(cell: Cell, settings: Settings) -> Network:
    """The wire limit of a real link. The simulator's is the paper's network, scaled as a ring."""
    if not cell.bits_per_second:
        return Network.linear(0.0, 0.0, 2.0)
    if settings.target != "simulator":
        return Network.linear(0.0, wire_bits(cell.hosts) / cell.bits_per_second, 2.0)
    latency = PAPER_LATENCY_SECONDS * (cell.ranks - 1) / (PAPER_RANKS - 1)
    slower = PAPER_BITS_PER_SECOND / cell.bits_per_second * _share(cell.ranks) / _share(PAPER_RANKS)
    return Network.linear(latency, PAPER_SECONDS_PER_BYTE * slower, PAPER_CONTENTION)


def wire_bits(hosts: int) -> float:
    """What each host's link carries for each byte of an all-reduce."""
    return _share(hosts) * 8 * FRAMING


def _share(hosts: int) -> float:
    """The bytes that each host must send, for each byte of an all-reduce."""
    return 2 * (hosts - 1) / hosts


def balance(cell: Cell, workload: Workload, settings: Settings) -> Cell:
    """The cell at the rate that gives the wire its share of forward's and backward's time."""
    wire_seconds = network_of(cell, settings).link(workload.bytes)
    rate = cell.bits_per_second * wire_seconds / workload.compute_seconds / WIRE_SHARES[cell.link]
    return replace(cell, bits_per_second=round(rate))


def bound(cell: Cell, workload: Workload, settings: Settings, peer: Peer) -> float:
    """A step time that no schedule of the peer's kind can beat, unless it codes without loss."""
    if peer.shard:
        workload = replace(workload, update_seconds=workload.update_seconds / cell.ranks)
    lower_bound = solver.cycle_lower_bound if peer.overlap else solver.lower_bound
    network = replace(network_of(cell, settings), ranks=cell.ranks)
    if peer.wire in (*NARROW, "auto"):
        return lower_bound(*as_coded(workload, network, peer.wire.replace("auto", "int8")))
    return lower_bound(workload, network)


def together_seconds(network: Network, size: int, count: int) -> float:
    """When the cost model ends `count` equal all-reduces that start at once, each on its lane."""
    gradients = tuple(Gradient(str(index), size, 0.0) for index in range(count))
    return solver.solve(Workload(gradients, 0.0, 0.0), network, "wfbp", count).step_seconds or 0.0
