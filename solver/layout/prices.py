"""The two cost models: seconds on a machine, and amounts that need no machine."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from ascwfbp.base import checks
from ascwfbp.solver.layout.graph import HEAVY, Graph
from ascwfbp.solver.layout.moves import ALL_REDUCE, Mesh, Step, share
from ascwfbp.solver.network import Network

CALLS_IN_A_MOVE = 4  # Its buffers, its copies and its wait.


def link(bytes_per_second: float, hop_seconds: float) -> Network:
    """A network from its wire's figures. Two ranks' ring sends each byte once, in two hops."""
    network = Network.linear(2 * hop_seconds, 1 / bytes_per_second, 2)
    return Network(network.latency_seconds, network.alone, network.link, ranks=2)


@dataclass(frozen=True)
class Machine:
    """The performance model. The devices of a node share one link to the other nodes.

    `bytes_per_second` is a device's memory traffic, and `update_bytes_per_second` counts the
    parameters that its optimizer updates. `busy_share` of a transfer's time is the device's own,
    and so hides behind no compute. Other collectives take `exchange_factor` times as long as their
    bytes would in an all-reduce. `call_seconds` is for the smallest operator, with its backward.
    In each move, a device waits for `wait_seconds` until the others have come to it.
    The defaults are round numbers for a GPU cluster.
    """

    OVERLAPS: ClassVar[bool] = True
    GRADIENT_WEIGHT: ClassVar[float] = 1.0

    between: Network = link(12.5e9, 5e-6)  # noqa: RUF009
    inside: Network = link(100e9, 2e-6)  # noqa: RUF009
    flops_per_second: float = 100e12
    bytes_per_second: float = 1e12
    update_bytes_per_second: float = 100e9
    busy_share: float = 0.0
    exchange_factor: float = 1.0
    call_seconds: float = 0.0
    wait_seconds: float = 0.0

    def __post_init__(self) -> None:
        checks.amount(self.busy_share, "busy_share", high=1.0)
        for name in ("exchange_factor", "call_seconds", "wait_seconds"):
            checks.amount(getattr(self, name), name)
        for name in ("between", "inside"):
            if checks.instance(getattr(self, name), Network, name).ranks == 1:
                raise ValueError("one rank uses no network: give a measurement on 2 or more")
        for name in ("flops_per_second", "bytes_per_second", "update_bytes_per_second"):
            if checks.amount(getattr(self, name), name, high=1e24) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")

    def compute(self, kind: str, flops: float, touched_bytes: float) -> float:
        return flops / self.flops_per_second + touched_bytes / self.bytes_per_second

    def update(self, held_bytes: float) -> float:
        return held_bytes / self.update_bytes_per_second

    def step(self, step: Step, tensor_bytes: float, per_node: int) -> float:
        held = share(step.mesh, step.after) + share(step.mesh, step.before) * bool(step.busiest)
        copied = 2 * held * tensor_bytes / self.bytes_per_second
        if not step.busiest:
            return copied
        hops = (step.devices - 1) * (2 if step.kind == ALL_REDUCE else 1)
        loads = zip((self.inside, self.between), _loads(step, per_node), strict=True)
        times = (_transfer(network, hops, load * tensor_bytes) for network, load in loads if load)
        factor = 1.0 if step.kind == ALL_REDUCE else self.exchange_factor
        fixed = CALLS_IN_A_MOVE * self.call_seconds + self.wait_seconds
        return copied + fixed + factor * max(times)

    def send(self, held_bytes: float, senders: int, leaves_node: bool) -> float:
        """From each of a node's `senders` devices to its partner in another stage."""
        if leaves_node:
            return _transfer(self.between, 1, held_bytes * senders)
        return _transfer(self.inside, 1, held_bytes)


@dataclass(frozen=True)
class Amounts:
    """The symbolic model, in bytes on the busiest link. It holds no figure of any hardware.

    The graph alone sets the weights. A forward pass counts as sending every tensor once, so work is
    divided wherever it matters. A collective counts as a tenth of a mean tensor's part, and the
    bytes that a device touches only break ties.
    """

    OVERLAPS: ClassVar[bool] = False
    GRADIENT_WEIGHT: ClassVar[float] = 0.75  # Some of these bytes hide behind backward.
    busy_share: ClassVar[float] = 0.0
    call_seconds: ClassVar[float] = 0.0

    flop_weight: float = 0.0
    start_bytes: float = 0.0

    @classmethod
    def of(cls, graph: Graph, devices: int) -> Amounts:
        flops = sum(op.flops for op in graph.operators if op.kind in HEAVY)
        everything = sum(value.bytes for value in graph.values)
        mean_part = everything / len(graph.values) / devices
        return cls(everything / max(flops, 1), mean_part / 10)

    def compute(self, kind: str, flops: float, touched_bytes: float) -> float:
        return flops * self.flop_weight * (kind in HEAVY) + touched_bytes * 1e-6

    def update(self, held_bytes: float) -> float:
        return held_bytes * 1e-6

    def step(self, step: Step, tensor_bytes: float, per_node: int) -> float:
        return step.busiest and self.start_bytes + max(_loads(step, per_node)) * tensor_bytes

    def send(self, held_bytes: float, senders: int, leaves_node: bool) -> float:
        return held_bytes * (senders if leaves_node else 1)


Prices = Machine | Amounts


def leaves_node(step: Step, per_node: int) -> bool:
    return bool(step.busiest and _loads(step, per_node)[1])


def _loads(step: Step, per_node: int) -> tuple[float, float]:
    """The shares of the tensor on a device's link inside its node, and on the node's own link."""
    near, devices = _in_one_node(step.mesh, step.axes, per_node), step.devices
    # A ring leaves each node once. In the other steps every device sends to every other.
    crossing = (near < devices) / near
    if step.kind != ALL_REDUCE:
        crossing = (devices - near) / (devices - 1)
    return step.busiest * (near > 1), step.busiest * per_node * crossing


@lru_cache(maxsize=1 << 14)
def _in_one_node(mesh: Mesh, axes: tuple[int, ...], per_node: int) -> int:
    """How many devices of a group along `axes` share a node."""
    near, room = 1, per_node
    for axis in reversed(range(len(mesh))):
        fitting = math.gcd(mesh[axis], room)
        near *= fitting if axis in axes else 1
        room = room // fitting if fitting == mesh[axis] else 1
    return near


@lru_cache(maxsize=1 << 14)
def _transfer(network: Network, hops: int, sent_bytes: float) -> float:
    """The network's curve is of a ring: its start-up is that of its hops, the rest its traffic."""
    ranks = network.ranks or 2
    start = network.alone(0)
    wire = network.alone(sent_bytes * ranks / (2 * (ranks - 1))) - start
    return start * hops / (2 * (ranks - 1)) + wire
