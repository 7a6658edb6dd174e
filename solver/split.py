"""Cuts a schedule's large transfers into smaller ones."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ascwfbp.base import checks
from ascwfbp.solver.schedule import CUT_BYTES, MAX_LANES, Schedule, Slice

MAX_PIECES = 4096
_NEAR = 1 / 8  # The share of its size by which a piece may be off, to leave a tensor whole.


def split_large(schedule: Schedule, max_bytes: int, lanes: int) -> Schedule:
    """Cut each transfer above `max_bytes` into near-equal ones, and deal all to the lanes in turn.

    If that changes the schedule, it loses its predicted time and bound.
    """
    return _split(schedule, max_bytes, lanes, sum)


def split_large_tensors(schedule: Schedule, max_bytes: int, lanes: int) -> Schedule:
    """`split_large`, but a transfer that is large only because it fuses many stays whole."""
    return _split(schedule, max_bytes, lanes, max)


def _split(
    schedule: Schedule, max_bytes: int, lanes: int, size: Callable[[list[int]], int]
) -> Schedule:
    lanes = checks.whole(lanes, "lanes", low=1, high=MAX_LANES)
    limit = piece_limit(max_bytes, "max_bytes", sum(t.bytes for t in schedule.transfers))
    pieces = []
    for transfer in schedule.transfers:
        sizes = [part.bytes for part in transfer.slices]
        is_large = size(sizes) > limit and not transfer.is_rows
        parts = _pieces(transfer.slices, limit) if is_large else [transfer.slices]
        pieces += [replace(transfer, slices=slices) for slices in parts]
    cut = dealt(Schedule(tuple(pieces), schedule.strategy), lanes)
    return schedule if cut.transfers == schedule.transfers else cut


def dealt(schedule: Schedule, lanes: int) -> Schedule:
    """Use the lanes in turn: one more than the model needs covers for another's stall."""
    transfers = (replace(t, lane=i % lanes) for i, t in enumerate(schedule.transfers))
    return replace(schedule, transfers=tuple(transfers))


def piece_limit(max_bytes: int, what: str, total_bytes: int) -> int:
    """A checked limit on a transfer's size, raised to the smallest slice if it is below that."""
    limit = max(checks.whole(max_bytes, what, low=1), CUT_BYTES)
    if total_bytes > limit * MAX_PIECES:
        raise ValueError(
            f"{what}={max_bytes} would cut {total_bytes} bytes into more than {MAX_PIECES} "
            f"transfers: give at least {-(-total_bytes // MAX_PIECES)}"
        )
    return limit


def _pieces(slices: Sequence[Slice], limit: int) -> list[tuple[Slice, ...]]:
    edges = [0, *accumulate(part.bytes for part in slices)]
    total = edges[-1]
    cuts = [0]
    while (left := total - cuts[-1]) > limit:
        count = -(-left // limit)
        even = cuts[-1] + left // count
        index = bisect_right(edges, even) - 1
        below = even - (even - edges[index] + slices[index].start_byte) % CUT_BYTES
        inside = [max(below, edges[index]), min(below + CUT_BYTES, edges[index + 1])]
        whole = [edge for edge in edges[index : index + 2] if abs(edge - even) <= _NEAR * limit]
        allowed = [cut for cut in (*whole, *inside) if 0 < cut - cuts[-1] <= limit]
        # A cut that is too early would leave more than the other pieces can hold.
        cuts.append(next((c for c in allowed if total - c <= (count - 1) * limit), allowed[-1]))

    pieces: list[list[Slice]] = [[] for _ in cuts]
    for part, (begin, end) in zip(slices, pairwise(edges), strict=True):
        first = bisect_right(cuts, begin)
        points = [begin, *cuts[first : bisect_left(cuts, end)], end]
        offset = part.start_byte - begin
        for index, (start, stop) in enumerate(pairwise(points), start=first - 1):
            pieces[index].append(Slice(part.tensor, start + offset, stop + offset))
    return [tuple(piece) for piece in pieces]
