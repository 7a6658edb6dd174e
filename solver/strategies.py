"""Strategy names, and `solve`, which turns one into a timed schedule."""

from __future__ import annotations

import re
from dataclasses import replace
from fractions import Fraction
from functools import partial

from ascwfbp.base import checks
from ascwfbp.solver import baselines
from ascwfbp.solver.bounds import lower_bound
from ascwfbp.solver.hosts import with_hosts
from ascwfbp.solver.network import Network
from ascwfbp.solver.problem import Problem
from ascwfbp.solver.rows import with_rows
from ascwfbp.solver.schedule import MAX_LANES, Schedule
from ascwfbp.solver.search import search
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.workload import Workload

STRATEGIES = ("optimal", "wfbp", "single", "buckets", "mg-wfbp", "asc-wfbp")
DEFAULT_BUCKET_BYTES = 25 * 2**20

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z]*)\s*", re.ASCII)
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def solve(
    workload: Workload,
    network: Network,
    strategy: str = "optimal",
    lanes: int | None = None,
    *,
    max_lanes: int = 4,
    max_group_bytes: int | None = None,
) -> Schedule:
    """Plan a step, and fill in its predicted time and a lower bound.

    `optimal` uses at most `lanes` lanes. Without `lanes` it takes the fewest, up to `max_lanes`,
    that come within 0.1% of the best. Its groups hold at most `max_group_bytes`, or one tensor.
    The other strategies deal their groups to `lanes` lanes in turn: by default one, and two
    for `asc-wfbp`. Only `optimal` sends a table as rows, or reduces by hosts.
    """
    check_strategy(strategy)
    max_lanes = checks.whole(max_lanes, "max_lanes", low=1, high=MAX_LANES)
    if lanes is not None:
        lanes = checks.whole(lanes, "lanes", low=1, high=MAX_LANES)
    if max_group_bytes is not None:
        max_group_bytes = checks.whole(max_group_bytes, "max_group_bytes", low=1)

    def plan(way: Network, sent: Workload) -> Schedule:
        return _solve(sent, way, strategy, lanes, max_lanes, max_group_bytes)

    if strategy != "optimal":
        return plan(network, workload)
    return with_hosts(lambda way: with_rows(partial(plan, way), workload, way), workload, network)


def _solve(
    workload: Workload,
    network: Network,
    strategy: str,
    lanes: int | None,
    max_lanes: int,
    max_group_bytes: int | None,
) -> Schedule:
    bound = lower_bound(workload, network)
    if not workload.gradients:
        return Schedule((), strategy, bound, bound)
    if strategy == "optimal":
        problem = Problem(workload, network, max_group_bytes)
        seeds = [_baseline_stops(workload, network, name) for name in STRATEGIES[1:]]
        plan, proven = search(problem, seeds, lanes, max_lanes)
        stops, assigned = plan.stops, plan.lanes
        bound = max(bound, proven)
    else:
        stops = _baseline_stops(workload, network, strategy)
        assigned = baselines.in_turn(stops, lanes or (2 if strategy == "asc-wfbp" else 1))

    sizes = [(gradient.name, gradient.bytes) for gradient in workload.gradients]
    schedule = Schedule(baselines.whole_tensors(sizes, stops, assigned), strategy)
    step = simulate(schedule, workload, network).step_seconds
    if abs(step - bound) <= 1e-9 * step:  # They differ only in the order of their additions.
        bound = step
    return replace(schedule, step_seconds=step, lower_bound_seconds=bound)


def is_strategy(name: str) -> bool:
    """Whether a text means a strategy rather than a file. Its size may still be malformed."""
    return isinstance(name, str) and (name in STRATEGIES or name.startswith("buckets:"))


def check_strategy(name: str) -> None:
    """Raise a ValueError that lists the choices, unless `solve` accepts the name."""
    if not is_strategy(name):
        raise ValueError(
            f"unknown strategy {checks.show(name)}: choose from {', '.join(STRATEGIES)}, "
            "or buckets:SIZE as in buckets:4MiB"
        )
    if name.startswith("buckets"):
        bucket_bytes(name)


def bucket_bytes(strategy: str) -> int:
    """The size that `buckets` or `buckets:SIZE` asks for."""
    if strategy == "buckets":
        return DEFAULT_BUCKET_BYTES
    match = _SIZE.fullmatch(strategy.removeprefix("buckets:").lower())
    size = int(Fraction(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if size < 1:
        raise ValueError(
            f"bad size in {checks.show(strategy)}: give at least one byte in B, kB, MB, GB, KiB, "
            "MiB or GiB, as in buckets:2.5MB"
        )
    return size


def _baseline_stops(workload: Workload, network: Network, strategy: str) -> list[int]:
    count = len(workload.gradients)
    if strategy == "wfbp":
        return list(range(1, count + 1))
    if strategy == "single":
        return [count]
    if strategy == "mg-wfbp":
        return baselines.merged_stops(workload, network, network.latency_seconds)
    if strategy == "asc-wfbp":
        return baselines.merged_stops(workload, network, 0.0)
    sizes = [gradient.bytes for gradient in workload.gradients]
    return baselines.bucket_stops(sizes, bucket_bytes(strategy))
