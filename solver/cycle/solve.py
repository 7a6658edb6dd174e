"""`solve_cycle`, which turns the best layout into a timed schedule."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from functools import partial

from ascwfbp.base import checks
from ascwfbp.solver.bounds import lower_bound
from ascwfbp.solver.cycle.bounds import cycle_lower_bound, sharded_lower_bound
from ascwfbp.solver.cycle.grid import Grid
from ascwfbp.solver.cycle.model import Layouts, Model
from ascwfbp.solver.cycle.search import Found, search
from ascwfbp.solver.halves import solve_halves
from ascwfbp.solver.hosts import with_hosts
from ascwfbp.solver.network import Network
from ascwfbp.solver.rows import with_rows
from ascwfbp.solver.schedule import MAX_LANES, Schedule, Transfer
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.split import piece_limit
from ascwfbp.solver.strategies import solve
from ascwfbp.solver.workload import Workload

_ROUNDING = 1 + 1e-9


def solve_cycle(
    workload: Workload,
    network: Network,
    lanes: int | None = None,
    *,
    max_lanes: int = 4,
    shard: bool = False,
    overlap: bool = True,
    max_group_bytes: int | None = None,
    group_seconds: float = 0.0,
) -> Schedule:
    """Plan a step whose transfers may last into the next forward, or whose update is sharded.

    It uses at most `lanes` lanes, or else the fewest up to `max_lanes` that come within 0.1% of
    the best found. `group_seconds` is charged for each transfer in the choice, but is not part of
    the predicted time. Where overlap gains nothing after that charge, the result does not
    overlap: without `shard` it is then the plan of `solve`. With `shard` no table travels as rows,
    since every rank would then keep all of its state. Without it, a script that reads the norm
    gets groups in halves, and one that reads the values gets no overlap.
    """
    max_lanes = checks.whole(max_lanes, "max_lanes", low=1, high=MAX_LANES)
    if lanes is not None:
        lanes = checks.whole(lanes, "lanes", low=1, high=MAX_LANES)
    group_seconds = checks.amount(group_seconds, "group_seconds")

    def plan(way: Network) -> Schedule:
        on_way = partial(
            _solve, way, lanes, max_lanes, shard, overlap, max_group_bytes, group_seconds
        )
        return on_way(workload) if shard else with_rows(on_way, workload, way)

    return with_hosts(plan, workload, network)


def _solve(
    network: Network,
    lanes: int | None,
    max_lanes: int,
    shard: bool,
    overlap: bool,
    max_group_bytes: int | None,
    group_seconds: float,
    workload: Workload,
) -> Schedule:
    def same_step() -> Schedule:
        return solve(
            workload,
            network,
            "optimal",
            lanes,
            max_lanes=max_lanes,
            max_group_bytes=max_group_bytes,
        )

    if not workload.gradients or not (shard or (overlap and workload.reads != "values")):
        return same_step()
    limit = workload.bytes
    if max_group_bytes is not None:
        limit = piece_limit(max_group_bytes, "max_group_bytes", workload.bytes)
    if shard:
        bound = sharded_lower_bound(workload, network, overlap)
    else:
        bound = cycle_lower_bound(workload, network)
    if workload.reads == "norm" and not shard:
        best = solve_halves(workload, network, lanes or min(max_lanes, 3), limit)
    else:
        model = Model(Grid(workload, limit, overlap), network, shard, group_seconds, bound)
        best = _schedule(model, search(model, lanes, max_lanes), overlap)
    step = simulate(best, workload, network).step_seconds

    charged = step + group_seconds * (len(best.transfers) - 1)
    if not shard and lower_bound(workload, network) <= charged * _ROUNDING:
        plain = same_step()
        plain_step = simulate(plain, workload, network).step_seconds
        saved = group_seconds * (len(best.transfers) - len(plain.transfers))
        if plain_step <= (step + saved) * _ROUNDING:
            best, step = plain, plain_step
    if bound <= step * _ROUNDING and step <= bound * _ROUNDING:
        bound = step
    return replace(best, step_seconds=step, lower_bound_seconds=bound)


def _schedule(model: Model, found: Found, overlap: bool) -> Schedule:
    """The layout's transfers. The first results to arrive are awaited in `step()` if it is free."""
    grid, points = model.grid, found.row[0]
    scores = model.score(Layouts.of([found.row]), found.lanes)
    order, lanes = scores.order[0].tolist(), scores.lanes[0].tolist()
    groups = [grid.slices(points[group], points[group + 1]) for group in order]
    count = len(groups)

    def awaiting(in_step: int) -> Schedule:
        marks = ["step"] * in_step + ["forward"] * (count - in_step)
        collective, strategy = "all_reduce", "overlap"
        if model.shard:
            marks.reverse()
            collective, strategy = "reduce_scatter", "shard+overlap" if in_step < count else "shard"
        transfers = zip(groups, lanes, marks, strict=True)
        return Schedule(
            tuple(Transfer(g, lane, collective, needed_at=mark) for g, lane, mark in transfers),
            strategy,
        )

    def cycle(in_step: int) -> float:
        return simulate(awaiting(in_step), grid.workload, model.network).step_seconds

    if not overlap:
        return awaiting(count)
    ceiling = cycle(0) * _ROUNDING
    if model.shard and cycle(count) <= ceiling:
        return awaiting(count)
    # What follows backward's last gradient is left to the forward, where a delay costs least.
    most = min(1 if model.shard else order.index(count - 1) + 1, count - 1)
    return awaiting(bisect_left(range(1, most + 1), True, key=lambda n: cycle(n) > ceiling))
