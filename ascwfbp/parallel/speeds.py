"""Measures the links and the devices, for the performance model."""

from __future__ import annotations

import socket
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ascwfbp.lanes import Lanes, Work
from ascwfbp.lanes.interference import TRIALS, busy_share, trial_bytes, wait_seconds
from ascwfbp.lanes.probe import measure_network
from ascwfbp.parallel.operator_speeds import OperatorTimes
from ascwfbp.parallel.starting import on_first_rank
from ascwfbp.profiler import network
from ascwfbp.profiler.graph import Captured
from ascwfbp.profiler.timing import mean_seconds
from ascwfbp.solver import Network
from ascwfbp.solver.layout import Machine

LANES = 2
TRIAL_SECONDS, SLOW_FLOPS = 0.1, 2e10  # A model that a slow device runs sooner gets shorter trials.
SIDES = {"cpu": 512, "cuda": 4096}


def devices_per_node(lanes: Lanes) -> int:
    """1 unless each host has an equal run of the ranks."""
    hosts = lanes.gather(socket.gethostname().encode(), "Finding the hosts")
    count = hosts.count(hosts[0])
    in_runs = hosts == [host for host in dict.fromkeys(hosts) for _ in range(count)]
    return count if in_runs else 1


def measure_machine(
    lanes: Lanes, device: torch.device, dtype: torch.dtype, per_node: int, captured: Captured
) -> Machine:
    """A collective. Ranks that share cores are timed sharing them.

    The devices are timed before the links and again after, as a shared host has slow spells.
    """
    work = sum(op.flops for op in captured.graph.operators)
    seconds = min(work / SLOW_FLOPS, TRIAL_SECONDS)
    early = _device_speeds(lanes, device, dtype, seconds)
    operators = OperatorTimes(captured, Machine(**early), lanes, device)
    operators.add_rounds()
    machine = _links(lanes, device, per_node, max(value.bytes for value in captured.graph.values))
    machine = replace(machine, wait_seconds=wait_seconds(lanes, device, seconds / 10))
    late = _device_speeds(lanes, device, dtype, seconds)
    operators.add_rounds()
    best = {name: max(speed, late[name]) for name, speed in early.items()}
    return operators.fitted(replace(machine, **best))


def _links(lanes: Lanes, device: torch.device, per_node: int, largest_bytes: int) -> Machine:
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
    texts = on_first_rank(lanes, lambda: [network.fit(*each).to_json() for each in samples])
    networks = list(map(Network.from_json, texts))
    lanes.open_up_to(device, LANES, None, two_way=True)
    share = busy_share(lanes, networks[0], device, largest_bytes)
    factor = _exchange_factor(lanes, networks[0], device, largest_bytes)
    return Machine(networks[0], networks[-1], busy_share=share, exchange_factor=factor)


def _exchange_factor(lanes: Lanes, link: Network, device: torch.device, size: int) -> float:
    """A reduce-scatter and an all-gather, over the all-reduce that sends as much."""
    length, what = (trial_bytes(link, size) // 4 // lanes.size + 1) * lanes.size, "Timing the moves"
    message = torch.zeros(length, dtype=torch.float32, device=device)

    calls = min(max(round(0.02 / max(link.alone(4 * length), 1e-6)), 1), 8)

    def seconds(*collectives: Callable[[int, torch.Tensor], Work]) -> float:
        def run() -> None:
            for collective in collectives:
                lanes.wait(collective(0, message), what)

        lanes.gather(b"", what)
        return lanes.slowest(mean_seconds(run, device, calls), what)

    halves = lanes.reduce_scatter, lanes.all_gather
    factors = [seconds(*halves) / seconds(lanes.all_reduce) for _ in range(TRIALS)]
    return min(max(statistics.median(factors), 1.0), 2.0)


@torch.no_grad()
def _device_speeds(
    lanes: Lanes, device: torch.device, dtype: torch.dtype, seconds: float
) -> dict[str, Any]:
    """Each trial lasts for about `seconds`, so that ranks on one core do take turns."""
    side = SIDES.get(device.type, SIDES["cpu"])
    square = torch.ones((2 * side, 2 * side), dtype=dtype, device=device)
    weight = torch.nn.Parameter(square.repeat(4, 1))
    ones = weight.grad = torch.ones_like(weight)
    trials: dict[str, tuple[Callable[[], object], float]] = {
        "flops_per_second": (lambda: square[:side] @ square, 8 * side**3),
        "bytes_per_second": (lambda: weight + ones, 3 * weight.nbytes),
        "update_bytes_per_second": (torch.optim.AdamW([weight]).step, weight.nbytes),
    }
    speeds, what = {}, "Timing the devices"

    def each(work: Callable[[], object], calls: int) -> float:
        return lanes.slowest(mean_seconds(work, device, calls), what)

    for name, (work, amount) in trials.items():
        each(work, 1)
        calls = max(round(seconds / each(work, 1)), 1)
        speeds[name] = amount / each(work, calls)
    return speeds
