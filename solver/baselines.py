"""The published grouping rules. Each returns the index after each group's last gradient."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ascwfbp.base import checks
from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import MAX_LANES, Schedule, Slice, Transfer
from ascwfbp.solver.workload import Workload


def buckets(sizes: Sequence[tuple[str, int]], bucket_bytes: int, lanes: int) -> Schedule:
    """Buckets of at most `bucket_bytes` over (name, bytes) pairs, dealt to the lanes in turn."""
    bucket_bytes = checks.whole(bucket_bytes, "bucket_bytes", low=1)
    lanes = checks.whole(lanes, "lanes", low=1, high=MAX_LANES)
    stops = bucket_stops([size for _, size in sizes], bucket_bytes)
    return Schedule(whole_tensors(sizes, stops, in_turn(stops, lanes)), f"buckets:{bucket_bytes}")


def bucket_stops(sizes: Sequence[int], bucket_bytes: int) -> list[int]:
    """Fill each bucket while the next tensor fits. A tensor that fits in none goes alone."""
    stops = []
    held = 0
    for index, size in enumerate(sizes):
        if index and held + size > bucket_bytes:
            stops.append(index)
            held = 0
        held += size
    return [*stops, len(sizes)] if sizes else []


def merged_stops(workload: Workload, network: Network, wait_seconds: float) -> list[int]:
    """Keep a group open if the next gradient comes within `wait_seconds` of its earliest start.

    MG-WFBP waits for one latency, and ASC-WFBP as released does not wait. Both plan on a serial
    timeline without packing, however many lanes then carry the groups.
    """
    gradients = workload.gradients
    stops = []
    held, free = 0, 0.0
    for stop, gradient in enumerate(gradients, start=1):
        held += gradient.bytes
        start = max(free, gradient.ready_seconds)
        if stop == len(gradients) or gradients[stop].ready_seconds >= start + wait_seconds:
            stops.append(stop)
            held, free = 0, start + network.alone(held)
    return stops


def in_turn(stops: Sequence[int], lanes: int) -> list[int]:
    return [index % lanes for index in range(len(stops))]


def whole_tensors(
    sizes: Sequence[tuple[str, int]], stops: Sequence[int], lanes: Iterable[int]
) -> tuple[Transfer, ...]:
    """One transfer for each run of tensors that ends at a stop, on that group's lane."""
    return tuple(
        Transfer(tuple(Slice(name, 0, size) for name, size in sizes[first:stop]), lane)
        for (first, stop), lane in zip(pairwise([0, *stops]), lanes, strict=True)
    )
