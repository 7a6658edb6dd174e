"""Chooses a program's schedule by timing the likely ones on the job's own ranks."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from ascwfbp.base import cache
from ascwfbp.base.race import race_now
from ascwfbp.compat import devices
from ascwfbp.lanes.probe import measure_network
from ascwfbp.profiler import network
from ascwfbp.program import costs
from ascwfbp.program.connection import Connection
from ascwfbp.program.executable import Executable, agree_on
from ascwfbp.program.nodes import COLLECTIVES, Graph
from ascwfbp.program.printing import show
from ascwfbp.program.schedules import Steps, candidates, name_of

VERSION = 1
TRIAL_SECONDS = 0.03
MOST_REPEATS = 100


@dataclass(frozen=True)
class Choice:
    executable: Executable
    schedule: str
    timings: dict[str, float]


def tune(graph: Graph, connection: Connection, kernels: bool, again: bool) -> Choice:
    """A collective. It runs on tensors of its own."""
    agree_on(graph, connection)
    connection.require_same({"kernels": str(kernels), "again": str(again)})
    graphs = candidates(graph, connection.size)
    if not kernels:
        graphs = {steps: one for steps, one in graphs.items() if "fuse" not in steps}
    named = {name_of(steps): one for steps, one in graphs.items()}
    key = [VERSION, show(graph), kernels, connection.gather(_setting(connection), "Tuning")]
    stored = cache.read("program", key) if connection.rank == 0 and not again else None
    if (winner := connection.gather(stored, "Tuning")[0]) in named:
        return Choice(Executable(named[winner], connection, kernels), winner, {})
    racers: dict[str, Executable] = {}
    compiled = kernels
    for name in _shortlist(graphs, connection):
        racers[name] = Executable(named[name], connection, compiled)
        compiled = racers[name].compiled  # After one failure, neither try nor warn again.
    winner, timings = _race(racers, connection)
    if connection.rank == 0 and compiled == kernels:
        cache.write("program", key, winner)
    return Choice(racers[winner], winner, timings)


def _setting(connection: Connection) -> list[object]:
    device, lanes = connection.device, connection.lanes
    model = devices.model_name(device)
    route = [lanes.route(device), lanes.transports[device.type]] if lanes else []
    return [socket.gethostname(), model, torch.get_num_threads(), torch.__version__, *route]


def _shortlist(graphs: Mapping[Steps, Graph], connection: Connection) -> list[str]:
    lanes, measured = connection.lanes, connection.measured
    if lanes is None or len(graphs) <= 2:
        return list(map(name_of, graphs))
    sent = [node for node in graphs[()].nodes if node.kind in COLLECTIVES]
    largest = max(math.prod(node.shape) * node.dtype.itemsize for node in sent)
    largest = min(largest, network.LARGEST_BYTES)
    if largest > measured.get("bytes", 0):
        samples = measure_network(lanes, connection.device, 2 if lanes.concurrent else 1, largest)
        measured["bytes"] = largest
        if lanes.rank == 0:
            fitted = network.fit(samples, lanes.size)
            measured["machine"] = costs.measure_machine(fitted, lanes.size, connection.device)
    chosen = costs.shortlist(graphs, measured["machine"]) if lanes.rank == 0 else []
    return list(connection.gather(list(map(name_of, chosen)), "Tuning")[0])


@torch.no_grad()
def _race(racers: Mapping[str, Executable], connection: Connection) -> tuple[str, dict[str, float]]:
    """The winner, and median seconds per call on the slowest rank. The first, plain, wins a tie."""
    samples: dict[tuple[str, tuple[int, ...]], torch.Tensor] = {}

    def trial(racer: Executable, repeats: int) -> float:
        keys = [(node.name, racer.shape_here(node) or ()) for node in racer.sources]
        for key, node in zip(keys, racer.sources, strict=True):
            if key not in samples:
                samples[key] = torch.ones(key[1], dtype=node.dtype, device=connection.device)
        tensors = [samples[key] for key in keys]
        connection.slowest(0.0)
        began = time.perf_counter()
        for seed in range(repeats):
            racer.function(seed, *tensors)
        devices.synchronize(connection.device)
        return connection.slowest(time.perf_counter() - began) / repeats

    first = min(trial(racer, 1) for racer in racers.values())
    repeats = max(1, min(int(TRIAL_SECONDS / max(first, 1e-6)), MOST_REPEATS))
    winner, seconds = race_now([partial(trial, racer, repeats) for racer in racers.values()])
    return list(racers)[winner], dict(zip(racers, seconds, strict=True))
