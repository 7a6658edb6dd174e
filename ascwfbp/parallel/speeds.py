"""Measures the links and the devices, for the performance model."""

from __future__ import annotations

import socket
from collections.abc import Callable

import torch

from ascwfbp.lanes import Lanes
from ascwfbp.lanes.probe import measure_network
from ascwfbp.parallel.starting import on_first_rank
from ascwfbp.profiler import network
from ascwfbp.profiler.timing import seconds_of
from ascwfbp.solver import Network
from ascwfbp.solver.layout import Machine

LANES = 2
SIDES = {"cpu": 512, "cuda": 4096}


def devices_per_node(lanes: Lanes) -> int:
    """1 unless each host has an equal run of the ranks."""
    hosts = lanes.gather(socket.gethostname().encode(), "Finding the hosts")
    count = hosts.count(hosts[0])
    in_runs = hosts == [host for host in dict.fromkeys(hosts) for _ in range(count)]
    return count if in_runs else 1


def measure_machine(
    lanes: Lanes, device: torch.device, dtype: torch.dtype, per_node: int, largest_bytes: int
) -> Machine:
    """A collective. Ranks that share cores are timed sharing them."""
    first = lanes.rank - lanes.rank % per_node
    across = range(0, lanes.size, per_node) if per_node < lanes.size else range(lanes.size)
    within = range(first, first + per_node) if 1 < per_node < lanes.size else None
    samples = []
    for ranks in filter(None, (across, within)):
        if lanes.rank in ranks:
            group = lanes.among(ranks)
            count = group.open_up_to(device, LANES, None, two_way=True)  # The moves use these too.
            samples.append((measure_network(group, device, count, largest_bytes), group.size))
        lanes.gather(b"", "Measuring the network")
    speeds = _device_speeds(lanes, device, dtype)
    texts = on_first_rank(lanes, lambda: [network.fit(*each).to_json() for each in samples])
    networks = list(map(Network.from_json, texts))
    return Machine(networks[0], networks[-1], *speeds)


@torch.no_grad()
def _device_speeds(lanes: Lanes, device: torch.device, dtype: torch.dtype) -> list[float]:
    side = SIDES.get(device.type, SIDES["cpu"])
    square = torch.ones((2 * side, 2 * side), dtype=dtype, device=device)
    weight = torch.nn.Parameter(square.repeat(4, 1))
    ones = weight.grad = torch.ones_like(weight)
    trials: list[tuple[Callable[[], object], float]] = [
        (lambda: square[:side] @ square, 8 * side**3),
        (lambda: weight + ones, 3 * weight.nbytes),
        (torch.optim.AdamW([weight]).step, weight.nbytes),
    ]
    speeds, what = [], "Timing the devices"
    for work, amount in trials:
        work()
        lanes.gather(b"", what)
        speeds.append(amount / lanes.slowest(seconds_of(work, device), what))
    return speeds
