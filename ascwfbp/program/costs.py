"""Estimates a schedule's time, well enough to choose the few that are worth timing."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ascwfbp.compat import devices
from ascwfbp.profiler.timing import seconds_of
from ascwfbp.program.layouts import Sliced
from ascwfbp.program.nodes import COLLECTIVES, Graph, Node
from ascwfbp.program.schedules import Steps
from ascwfbp.program.stages import Block, Stage, is_kernel, plan
from ascwfbp.solver import Network

CALL_SECONDS = 1e-5
DROPOUT_PASSES = {True: 3, False: 30}  # In a kernel, and operator by operator.
HOPELESS = 1.5
FEW_ROWS = 16  # A matmul reads its other operand for each tile, at the cost of about so many rows.


@dataclass(frozen=True)
class Machine:
    network: Network
    ranks: int
    seconds_per_flop: float
    seconds_per_byte: float


def measure_machine(network: Network, ranks: int, device: torch.device) -> Machine:
    side = 2048 if devices.is_gpu(device) else 384
    square = torch.ones((side, side), dtype=torch.float32, device=device)
    run = torch.ones(1 << 21, dtype=torch.float32, device=device)
    per_flop = seconds_of(lambda: square @ square, device) / (2 * side**3)
    per_byte = seconds_of(lambda: run + run, device) / (2 * run.nbytes)
    return Machine(network, ranks, per_flop, per_byte)


def shortlist(graphs: Mapping[Steps, Graph], machine: Machine) -> list[Steps]:
    """Plain, and for each way of sending its best whole schedule and two best chunk counts.

    The model takes sending to be free for the processor. So it only ranks like against like, and
    drops what it finds far behind.
    """
    seconds = {steps: estimate(graph, machine) for steps, graph in graphs.items()}
    best: dict[Steps, Steps] = {}
    for steps in sorted(graphs, key=seconds.__getitem__):
        best.setdefault(tuple(step for step in steps if step != "fuse"), steps)
    taken: defaultdict[tuple[Steps, bool], list[Steps]] = defaultdict(list)
    for unfused, steps in best.items():
        sending = tuple(step for step in unfused if not step.startswith("overlap"))
        if seconds[steps] <= HOPELESS * min(seconds.values()) or not unfused:
            taken[sending, sending == unfused].append(steps)
    return list(dict.fromkeys([(), *(steps for group in taken.values() for steps in group[:2])]))


def estimate(graph: Graph, machine: Machine) -> float:
    return sum(_block_seconds(graph, block, machine) for block in plan(graph))


def _block_seconds(graph: Graph, block: Block, machine: Machine) -> float:
    """The busiest processor or link sets the pace, and the others add one chunk's time."""
    busy: defaultdict[object, float] = defaultdict(float)
    waits = 0.0
    for stage in block.stages:
        node = stage[0]
        if node.kind not in COLLECTIVES:
            busy["compute", node.ranks] += _compute_seconds(graph, stage, block.chunks, machine)
        elif size := _wire_bytes(node, machine):
            wire = block.chunks * machine.network.link(size / block.chunks)
            busy["link", node.operands[0].ranks] += wire
            waits += machine.network.latency_seconds
    pace = max(busy.values(), default=0.0)
    return waits + pace + (sum(busy.values()) - pace) / block.chunks


def _wire_bytes(node: Node, machine: Machine) -> float:
    """The size of an all-reduce among all ranks in which each sends as much as it does here."""
    size, whole = _size(node, machine), math.prod(node.shape) * node.dtype.itemsize
    if node.kind == "send":
        sent = _bytes(node, machine)
    else:
        sent = whole * (size - 1) / size * (2 if node.kind == "all_reduce" else 1)
    return sent * machine.ranks / (2 * (machine.ranks - 1))


def _compute_seconds(graph: Graph, stage: Stage, chunks: int, machine: Machine) -> float:
    node = stage[0]
    if node.kind == "view":
        return 0.0
    if node.kind == "matmul":
        first = zip(node.operands[0].shape, node.labels[0], strict=True)
        summed = math.prod(length for length, label in first if (label or 0) < 0)
        flops = 2 * summed * (math.prod(node.shape) + chunks * FEW_ROWS * node.shape[-1])
        share = 1 if node.cut is None else _size(node, machine)
        return flops / share * machine.seconds_per_flop + chunks * CALL_SECONDS
    read = {operand for one in stage for operand in one.operands if operand not in stage}
    written = [n for n in stage if n in graph.kept or not set(graph.users[n]) <= set(stage)]
    moved = sum(_bytes(one, machine) for one in [*read, *written])
    masks = sum(_bytes(one, machine) for one in stage if one.kind == "dropout")
    moved += masks * DROPOUT_PASSES[is_kernel(stage)]
    return moved * machine.seconds_per_byte + chunks * CALL_SECONDS


def _size(node: Node, machine: Machine) -> int:
    return len(node.ranks) if node.ranks else machine.ranks


def _bytes(node: Node, machine: Machine) -> float:
    share = _size(node, machine) if isinstance(node.layout, Sliced) else 1
    return math.prod(node.shape) * node.dtype.itemsize / share
