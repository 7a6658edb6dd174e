"""Chooses the transfers that are reduced inside each host before they cross the network.

That sends fewer bytes over the link but takes three moves, so small transfers may do without.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule, Transfer
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.workload import Workload


def with_hosts(
    plan: Callable[[Network], Schedule], workload: Workload, network: Network
) -> Schedule:
    """What `plan` makes of the network at its best, with each transfer sent the cheaper way."""
    found = plan(network.at_best())
    return found if network.by_hosts is None else by_cheaper_way(found, workload, network)


def by_cheaper_way(schedule: Schedule, workload: Workload, network: Network) -> Schedule:
    ways = {algorithm: network.for_algorithm(algorithm) for algorithm in ("auto", "hosts")}

    def choose(transfer: Transfer) -> Transfer:
        size = network.equivalent_bytes(transfer)
        costs = {name: _cost(way, size) for name, way in ways.items()}
        return replace(transfer, algorithm=min(costs, key=costs.__getitem__))

    chosen = replace(schedule, transfers=tuple(map(choose, schedule.transfers)))
    return replace(chosen, step_seconds=simulate(chosen, workload, network).step_seconds)


def _cost(way: Network, size: float) -> float:
    """The time until a transfer ends on an idle link, and that for which it holds up others."""
    return max(way.alone(size), way.latency_seconds + way.link(size)) + way.link(size)
