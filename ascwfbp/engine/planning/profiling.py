"""The pause in which the ranks pool their profiles and measure the network, and rank 0 solves."""

from __future__ import annotations

import socket
import statistics
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from ascwfbp.base.deadlines import within
from ascwfbp.engine.config import Config
from ascwfbp.lanes import Lanes
from ascwfbp.lanes.probe import measure_network
from ascwfbp.profiler import network
from ascwfbp.profiler.forecast import crowding_seconds, jitter_seconds, with_sending
from ascwfbp.profiler.recorder import Recorder, summarise
from ascwfbp.solver import CodecCost, Network, Schedule, Workload
from ascwfbp.solver.shortlist import shortlist
from ascwfbp.solver.wire import with_wire

PROFILE_ROUNDS = 6
USUAL_LANES, MOST_LANES = 3, 12
BACKWARD_SHARE = 0.5  # At least, of compute.
SOLVE_SECONDS = 30.0
CANDIDATE_SECONDS = 2.0


@dataclass(frozen=True)
class Survey:
    """The same on every rank. The cost model's favourite is the first candidate."""

    workload: Workload
    network: Network
    candidates: tuple[Schedule, ...]
    jitter_seconds: float  # The candidates' steps include it.
    hosts: tuple[str, ...]
    rank_compute_seconds: tuple[float, ...]
    reader: str
    most_lanes: int


def take_survey(
    lanes: Lanes,
    config: Config,
    recorder: Recorder,
    in_force: Schedule,
    sizes: dict[str, int],
    dtype: torch.dtype,
    open_lanes: Callable[[int], None],
    known: Survey | None = None,
) -> Survey | str:
    """A collective on idle lanes. Returns the reason if there is no plan.

    The network is measured unless it is `known` from an earlier survey.
    """
    times, step_seconds = np.zeros((PROFILE_ROUNDS, 3 + 2 * len(sizes))), 0.0
    device = recorder.clock.device
    try:
        times[:], step_seconds = recorder.times(list(sizes)), recorder.step_seconds()
    except Exception:  # The other ranks are waiting for this one's times, so it sends some.
        times[:] = np.inf
    mine = socket.gethostname(), float(np.median(times[:, 1])), recorder.preempted_seconds()
    rows = lanes.pool((*mine, step_seconds, *recorder.habit()), "Sharing the profile")
    hosts, compute, preempted, steps, norms, readers = zip(*rows, strict=True)
    reader = next(filter(None, readers), "")
    reads = "values" if reader else "norm" if any(norms) else None
    lanes.combine(torch.from_numpy(times), "Sharing the profile", dist.ReduceOp.MAX)
    tables = recorder.tables(
        lambda rows: lanes.combine(rows, "Sharing the profile", dist.ReduceOp.MAX)
    )
    codecs = _codecs(lanes, config, recorder, dtype)
    if known:
        count = known.most_lanes
    else:
        size = sum(sizes.values())
        count, samples = _measure(lanes, config, device, open_lanes, size, max(compute))
        by_hosts = measure_network(lanes, device, count, _largest_message(size), True)
        teams = len(lanes.teams) if by_hosts else 0

    def plan() -> list[str]:
        if not np.isfinite(times).all():
            raise RuntimeError("a rank could not time its steps")
        workload = replace(summarise(times, sizes, tables), reads=reads, codecs=codecs)
        found = known.network if known else network.fit(samples, lanes.size, by_hosts, teams)
        lost = statistics.fmean(preempted)
        workload = with_sending(workload, found, lost)
        if config.shard:  # The solver takes the time of the whole update, and a rank did a part.
            workload = replace(workload, update_seconds=workload.update_seconds * lanes.size)
        listed = partial(
            shortlist,
            strategy=str(config.schedule),
            lanes=config.lanes,
            max_lanes=count,
            overlap=config.overlap,
            shard=config.shard,
            budget_seconds=CANDIDATE_SECONDS,
            spare_lanes=lanes.transports[device.type] != "nccl",
        )
        candidates = with_wire(listed, workload, found, config.wire, config.shard)
        jitter = jitter_seconds(min(steps), in_force, workload, found)
        jitter += crowding_seconds(lost, in_force, candidates[0], workload, found)
        plans = map(Schedule.to_json, candidates)
        return [workload.to_json(), found.to_json(), repr(jitter), *plans]

    answer: list[str] | str = ""
    if lanes.rank == 0:
        try:
            answer = within(min(SOLVE_SECONDS, lanes.timeout / 3), plan)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
    answer = lanes.share(answer, "Sharing the plan")
    if isinstance(answer, str):
        return answer
    workload, found = Workload.from_json(answer[0]), Network.from_json(answer[1])
    jitter = float(answer[2])
    candidates = tuple(
        replace(plan, step_seconds=(plan.step_seconds or 0.0) + jitter)
        for plan in map(Schedule.from_json, answer[3:])
    )
    return Survey(workload, found, candidates, jitter, hosts, compute, reader, count)


def _codecs(
    lanes: Lanes, config: Config, recorder: Recorder, dtype: torch.dtype
) -> tuple[CodecCost, ...] | None:
    """Each figure at its worst over the ranks. Only the solver's own plans are coded unasked."""
    if config.compression is not None or lanes.size == 1:
        return None
    lossless = config.schedule == "optimal" and lanes.has_lossless
    mine = recorder.sample.costs(lanes.coding_device(recorder.clock.device), dtype, lossless)
    pooled = lanes.pool(list(map(astuple, mine)), "Sharing the profile")
    return tuple(CodecCost(*map(max, *costs)) for costs in zip(*pooled, strict=True))


def _largest_message(model_bytes: int) -> int:
    """One on each lane should take at most half the model's memory."""
    is_roomy = model_bytes >= 2 * USUAL_LANES * network.LARGEST_BYTES
    return model_bytes if is_roomy else min(model_bytes, network.LARGEST_BYTES // 4)


def _measure(
    lanes: Lanes,
    config: Config,
    device: torch.device,
    open_lanes: Callable[[int], None],
    size: int,
    compute_seconds: float,
) -> tuple[int, list[network.Sample]]:
    """On twice the lanes, for as long as those leave the link idle. Returns their number too.

    NCCL's lanes are costly, and it has settings of its own for more connections.
    """
    count = config.lanes or USUAL_LANES
    while True:
        open_lanes(count)
        samples = measure_network(lanes, device, count, _largest_message(size))
        is_fixed = config.lanes or count >= MOST_LANES or lanes.transports[device.type] == "nccl"
        backward = BACKWARD_SHARE * compute_seconds
        if is_fixed or not network.needs_more_lanes(samples, count, size, backward):
            return count, samples
        count *= 2
