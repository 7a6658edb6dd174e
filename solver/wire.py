"""Chooses the format in which each group's values cross the link."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ascwfbp.base import checks
from ascwfbp.solver.extrapolate import with_share
from ascwfbp.solver.network import Curve, Network
from ascwfbp.solver.schedule import NARROW, Schedule, Transfer
from ascwfbp.solver.simulator import MOVE_SECONDS, simulate, turn_seconds
from ascwfbp.solver.workload import Workload

WIRES = ("exact", *NARROW, "auto")
SLACK = 1.02  # A more exact format may make the step so much longer.
DOUBT = 1.25  # A gain below this is left for a race to confirm.
MOST_TRIALS = 32

Plan = Callable[[Workload, Network], list[Schedule]]


def check_wire(wire: object) -> None:
    if wire not in WIRES:
        raise ValueError(f"wire is {checks.show(wire)}. Use one of {', '.join(map(repr, WIRES))}.")


def with_wire(
    plan: Plan, workload: Workload, network: Network, wire: str, shard: bool = False
) -> list[Schedule]:
    """What `plan` makes of the job as `wire` lets it travel, with the favourite first.

    "exact" and "auto" choose among the codecs that the workload has measured. Where there are
    none, "auto" assumes that they take no time.
    """
    planned = cache(partial(_planned, plan, workload, network, shard))
    if wire in NARROW:
        return planned(wire)
    plain = plan(workload, network)
    formats = [cost.wire for cost in workload.codecs or () if cost.wire == "lossless"]
    formats += ["bf16", "int8"] * (wire == "auto")

    def seconds(schedule: Schedule) -> float:
        return simulate(schedule, workload, network).step_seconds

    steps = {name: seconds(in_format(plain[0], name, network)) for name in (None, *formats)}
    if wire == "auto" and steps[None] > SLACK * (
        workload.compute_seconds + workload.update_seconds
    ):
        steps["int8"] = min(steps["int8"], seconds(planned("int8")[0]))  # It wants fewer groups.
    chosen = next(name for name, step in steps.items() if step <= SLACK * min(steps.values()))
    if chosen is None:
        return plain
    coded = planned(chosen)
    if chosen in NARROW:
        exact = min((name for name in steps if name not in NARROW), key=steps.__getitem__)
        wider = [exact, *["bf16"] * (chosen == "int8")]
        widen = partial(_widened, wider=wider, workload=workload, network=network)
        slack = SLACK * min(steps.values()) / steps[chosen]
        # The favourite as it was stays in the race, in case the model has made too light of bytes.
        coded = [*(widen(schedule, slack=slack) for schedule in coded[:3]), coded[0]]
    if steps[None] < DOUBT * steps[chosen] and len(plain) > 1:
        coded = [*coded[:2], plain[0], plain[-1]]
    distinct = {schedule.transfers: schedule for schedule in reversed(coded)}
    return [schedule for schedule in coded if distinct[schedule.transfers] is schedule]


def in_format(
    schedule: Schedule,
    wire: str | None,
    network: Network | None = None,
    numbers: Container[int] | None = None,
) -> Schedule:
    """With all its groups in one format, or those of some `numbers`. Rows stay exact."""
    by_hosts = wire is not None and network is not None and network.by_hosts is not None
    transfers = tuple(
        transfer
        if transfer.is_rows or (numbers is not None and number not in numbers)
        else replace(transfer, wire=wire, algorithm="hosts" if by_hosts else transfer.algorithm)
        for number, transfer in enumerate(schedule.transfers)
    )
    return replace(schedule, transfers=transfers)


def as_coded(
    workload: Workload, network: Network, wire: str, shard: bool = False
) -> tuple[Workload, Network]:
    """The same job, for planners and bounds that know of no formats.

    Its link is faster by what the codec saves. Rows are not coded, so they are larger by as much.
    """
    share = _share(workload, wire, shard)
    gradients = tuple(
        replace(g, touched_bytes=g.touched_bytes and round(g.touched_bytes / share))
        for g in workload.gradients
    )
    return replace(workload, gradients=gradients), with_share(network, share)


def sent_bytes(schedule: Schedule, workload: Workload) -> int:
    """`Schedule.sent_bytes`, less what the codecs save."""
    return schedule.sent_bytes - sum(saved_bytes(t, workload) for t in schedule.transfers)


def saved_bytes(transfer: Transfer, workload: Workload) -> int:
    if transfer.wire is None:
        return 0
    shard = transfer.collective == "reduce_scatter"
    return round(transfer.bytes * (1 - _share(workload, transfer.wire, shard)))


def _share(workload: Workload, wire: str, shard: bool) -> float:
    """Half of a sharded group's traffic is weights, which are never rounded."""
    share = workload.codec(wire).share
    return (1 + share) / 2 if shard and wire in NARROW else share


def _with_moves(way: Network, turn: float) -> Network:
    """Each transfer starts later, by at least one coded exchange."""
    extra = way.latency_seconds + turn + MOVE_SECONDS
    alone = Curve(way.alone.bytes, tuple(seconds + extra for seconds in way.alone.seconds))
    return replace(way, latency_seconds=way.latency_seconds + extra, alone=alone)


def _planned(
    plan: Plan, workload: Workload, network: Network, shard: bool, wire: str
) -> list[Schedule]:
    touched = {gradient.name: gradient.touched_bytes for gradient in workload.gradients}
    schedules = []
    coded, link = as_coded(workload, network, wire, shard)
    if workload.codec(wire).share < 1:
        link = link.changed(partial(_with_moves, turn=turn_seconds(workload)))
    for found in plan(coded, link):
        transfers = tuple(
            replace(t, sent_bytes=touched[t.tensors[0]]) if t.is_rows else t
            for t in in_format(found, wire, network).transfers
        )
        schedules.append(_timed(replace(found, transfers=transfers), workload, network))
    # The planners do not see each coded group's processor time, which may change the favourite.
    return sorted(schedules[:2], key=lambda schedule: schedule.step_seconds or 0.0) + schedules[2:]


def _widened(
    schedule: Schedule, wider: list[str | None], slack: float, workload: Workload, network: Network
) -> Schedule:
    """Each group, from the smallest on, takes the first of `wider` for which the step has room."""
    transfers, limit = schedule.transfers, slack * (schedule.step_seconds or 0.0)
    order = sorted(range(len(transfers)), key=lambda number: transfers[number].bytes)
    left = [set(run.tolist()) for run in np.array_split(order, MOST_TRIALS) if len(run)]
    for wire in wider:
        for numbers in list(left):
            tried = _timed(in_format(schedule, wire, network, numbers), workload, network)
            if (tried.step_seconds or 0.0) <= limit:
                schedule = tried
                left.remove(numbers)
    return schedule


def _timed(schedule: Schedule, workload: Workload, network: Network) -> Schedule:
    step, bound = simulate(schedule, workload, network).step_seconds, schedule.lower_bound_seconds
    return replace(schedule, step_seconds=step, lower_bound_seconds=bound and min(bound, step))
