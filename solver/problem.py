"""A workload and a network as the arrays that the search works on.

Boundary j lies after the first j gradients, and a group runs from one boundary to a later one.
A state is a column of times: when the link is free, then when each lane is, in rising order.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ascwfbp.solver.bounds import least_total
from ascwfbp.solver.network import Floats, Network
from ascwfbp.solver.workload import Workload

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Plan:
    """The boundary that ends each group, its lane, and the time of the step."""

    stops: list[int]
    lanes: list[int]
    step_seconds: float


class Problem:
    """Arrays with one entry for each boundary, and the cost model applied to many states."""

    def __init__(self, workload: Workload, network: Network, max_group_bytes: int | None) -> None:
        sizes = np.array([gradient.bytes for gradient in workload.gradients], dtype=np.float64)
        self.count = len(sizes)
        self.latency = network.latency_seconds
        self.pack = workload.pack_seconds_per_byte
        self.compute = workload.compute_seconds
        self.update = workload.update_seconds
        self.sent: Floats = np.concatenate([[0.0], np.cumsum(sizes)])
        self.ready: Floats = np.array([0.0, *(g.ready_seconds for g in workload.gradients)])

        total = float(self.sent[-1])
        largest = min(total, max(max_group_bytes or total, float(sizes.max())))
        # The earliest boundary at which a group that ends at each boundary may begin.
        fits = np.searchsorted(self.sent, self.sent - (max_group_bytes or total))
        self._earliest = np.minimum(fits, np.maximum(np.arange(self.count + 1) - 1, 0))
        self._alone = network.alone.points_up_to(largest)
        self._link = network.link.points_up_to(largest)
        # The least time that the gradients after each boundary keep the link and the lanes busy.
        self.link_left = least_total(network.link, total - self.sent, largest)
        self.lane_left = least_total(network.alone, total - self.sent, largest)
        self.link_left[-1] = self.lane_left[-1] = 0.0

        packed = self.ready[1:] + self.pack * sizes
        self._floor = max(
            self.compute,
            float((packed + self.alone(sizes)).max()),
            float((packed + self.latency + self.link(sizes)).max()),
            float((self.ready[1:] + self.latency + self.link_left[:-1]).max()),
        )
        # Times closer than this differ only by rounding.
        self.noise = 1e-14 * (self._floor + self.update)

    def alone(self, sizes: Floats) -> Floats:
        return np.interp(sizes, *self._alone)

    def link(self, sizes: Floats) -> Floats:
        return np.interp(sizes, *self._link)

    def floor(self, lanes: int) -> float:
        """A step time that no grouping of whole tensors beats on this many lanes."""
        shared = self.ready[1:] + self.lane_left[:-1] / lanes
        return max(self._floor, float(shared.max())) + self.update

    def earliest_begins(self, deadline: float) -> list[int]:
        """For each boundary, the first one at which a group that ends there can usefully begin.

        A group from i to j holds back all the bytes from i on until j is ready.
        """
        latest_ready = deadline - self.latency - self.link_left
        begins: list[int] = np.searchsorted(latest_ready, self.ready).clip(self._earliest).tolist()
        return begins

    def allows(self, stops: list[int]) -> bool:
        """Whether the groups respect the limit on their size."""
        return bool((self._earliest[stops] <= [0, *stops[:-1]]).all())

    def fullest_stops(self) -> list[int]:
        """The fewest groups that respect the limit on their size."""
        stops = [self.count]
        while begin := int(self._earliest[stops[-1]]):
            stops.append(begin)
        return stops[::-1]

    def send(self, states: Floats, sent: Floats, stop: int) -> tuple[Floats, Floats]:
        """Follow each state, reached after `sent` bytes, with one group that ends at `stop`.

        Returns the new states and the groups' end times. The group takes the lane that is free
        first: any other would start it later and, as groups start in order, waste that lane.
        """
        sizes = self.sent[stop] - sent
        ready = self.ready[stop] + self.pack * sizes if self.pack else self.ready[stop]
        start = np.maximum(states[1], ready)
        after = np.empty(states.shape)
        np.add(np.maximum(states[0], start + self.latency), self.link(sizes), out=after[0])
        end = np.maximum(after[0], start + self.alone(sizes))
        # Insert `end` among the other lanes, none of which can be used before `start`.
        if len(states) > 2:
            others = np.maximum(states[2:], start)
            np.minimum(others, end, out=after[1:-1])
            np.maximum(others[-1], end, out=after[-1])
            np.maximum(after[2:-1], others[:-1], out=after[2:-1])
        else:
            after[1] = end
        return after, end

    def plan(self, stops: list[int], lanes: int) -> Plan:
        """Time the groups, each on the first of the lanes that let it start soonest."""
        sizes = np.diff(self.sent[[0, *stops]])
        ready = self.ready[stops] + self.pack * sizes
        free = [0.0] * lanes
        start = link_free = 0.0
        assigned = []
        costs = zip(
            ready.tolist(), self.alone(sizes).tolist(), self.link(sizes).tolist(), strict=True
        )
        for packed, alone, link in costs:
            start = max(packed, min(free), start)
            lane = next(lane for lane, time in enumerate(free) if time <= start)
            link_free = max(link_free, start + self.latency) + link
            free[lane] = max(link_free, start + alone)
            assigned.append(lane)
        return Plan(stops, assigned, max(self.compute, *free) + self.update)
