"""The dynamic program: one pass over the boundaries, keeping the undominated states at each.

The cost model is monotone, so a state that is nowhere later than another can replace it. While
every front fits in the pass's width, the pass is exact. When one does not, a beam drops the
surplus states and so finds real plans, while a relaxed pass merges them into states that are
better than any of them and so finds a lower bound.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ascwfbp.solver.network import Floats
from ascwfbp.solver.problem import Indices, Problem

# The fixed cost of handling a boundary or picking a state, in units of one number of one state.
_BOUNDARY_WORK = 3500
_PICK_WORK = 700


@dataclass(frozen=True)
class Pass:
    """How a pass thins its fronts."""

    width: int
    relax: bool
    link_weight: float = 1.0  # The link's delay counts for more in a beam: it adds up over groups.


@dataclass(frozen=True)
class Sweep:
    """What a pass found. Columns of `states` are in the order of their boundaries."""

    states: Floats
    boundaries: Indices
    stops: list[int] | None  # The best path, if one met the cutoff.
    bound_seconds: float  # No plan's step is shorter. 0 if the pass proves nothing.
    work: int


def sweep(
    problem: Problem,
    lanes: int,
    style: Pass,
    cutoff_seconds: float,
    *,
    cuts: list[int] | None = None,
    max_work: float = math.inf,
) -> Sweep:
    """Look for the best plan with a step of at most `cutoff_seconds`, cut only at `cuts`."""
    complete = cuts is None
    cuts = cuts or list(range(1, problem.count + 1))
    deadline = cutoff_seconds - problem.update + problem.noise * 100
    pool = _Pool(lanes)
    in_time = problem.earliest_begins(deadline)
    work = 0
    stops, finish = None, math.inf
    for stop, following in zip(cuts, [*cuts[1:], problem.count], strict=True):
        pool.retire(in_time[stop], float(problem.ready[stop]))
        if pool.first == pool.size:
            break
        if work > max_work:
            complete = False
            break
        live = slice(pool.first, pool.size)
        after, _ = problem.send(pool.states[:, live], pool.sent[live], stop)
        work += _BOUNDARY_WORK + after.size
        if stop == problem.count:
            best = int(after[-1].argmin())
            if after[-1, best] <= deadline:
                stops, finish = [*pool.path(pool.first + best), stop], float(after[-1, best])
            break
        # Being free before the next group can use it is worth nothing. Forgetting that lets
        # more states replace each other.
        np.maximum(after[1:], problem.ready[following], out=after[1:])
        np.maximum(after[0], after[1] + problem.latency, out=after[0])
        viable = after[0] <= deadline - problem.link_left[stop]
        viable &= after[-1] <= deadline
        viable &= after[1:].sum(axis=0) <= lanes * deadline - problem.lane_left[stop]
        parents = viable.nonzero()[0]
        if len(parents):
            front = _front(after.take(parents, axis=1), style, problem.noise)
            pool.add(front.states, parents[front.picks] + pool.first, stop, problem.sent[stop])
            complete &= style.relax or front.whole
            work += front.work
    bound = min(cutoff_seconds, max(finish, problem.compute) + problem.update) if complete else 0.0
    return Sweep(pool.states[:, : pool.size], pool.boundaries[: pool.size], stops, bound, work)


@dataclass(frozen=True)
class _Front:
    states: Floats
    picks: list[int]
    whole: bool  # Every state that was left out is dominated by one that was kept.
    work: int


def _front(states: Floats, style: Pass, noise: float) -> _Front:
    """Keep the earliest state, then again and again the one that the kept ones replace worst."""
    weighted = states.copy()
    weighted[0] *= style.link_weight
    # Just enough to put a state before those that it dominates, where their losses tie.
    bias = 1e-6 * (weighted.sum(axis=0) + 3 * len(states) * states[0])
    best = int(bias.argmin())
    picks, losses = [], []
    left = np.arange(len(bias))
    loss = np.full(len(bias), math.inf)
    work = 0
    while True:
        picks.append(int(left[best]))
        losses.append((weighted[:, best, None] - weighted).max(axis=0))
        np.minimum(loss, losses[-1], out=loss)
        work += _PICK_WORK + weighted.size // 4
        if len(left) > 200 and len(picks) in (2, 5, 12) and len(picks) < style.width:
            # By now most states are dominated, and need not be looked at again.
            alive = np.flatnonzero(loss > noise)
            if len(alive):
                weighted, losses = weighted.take(alive, axis=1), [row[alive] for row in losses]
                left, loss, bias = left[alive], loss[alive], bias[alive]
        best = int((loss - bias).argmax())
        if loss[best] <= noise:
            best = int(loss.argmax())
        whole = bool(loss[best] <= noise)
        if whole or len(picks) == style.width:
            break
    kept = states.take(picks, axis=1)
    if style.relax and not whole:
        surplus = np.flatnonzero(loss > noise)
        nearest = np.array(losses).take(surplus, axis=1).argmin(axis=0)
        for times, others in zip(kept, states.take(left[surplus], axis=1), strict=True):
            np.minimum.at(times, nearest, others)
    return _Front(kept, picks, whole, work)


class _Pool:
    """Every state kept so far. Those from `first` on can still begin a useful group."""

    def __init__(self, lanes: int) -> None:
        self.states: Floats = np.zeros((1 + lanes, 1024))
        self.sent: Floats = np.zeros(1024)
        self.boundaries: Indices = np.zeros(1024, dtype=np.intp)
        self.parents: list[int] = [0]
        self.first, self.size = 0, 1

    def add(self, states: Floats, parents: Indices, boundary: int, sent: float) -> None:
        added = slice(self.size, self.size + len(parents))
        if added.stop > len(self.sent):
            self.states = np.pad(self.states, ((0, 0), (0, added.stop)))
            self.sent = np.pad(self.sent, (0, added.stop))
            self.boundaries = np.pad(self.boundaries, (0, added.stop))
        self.states[:, added] = states
        self.sent[added] = sent
        self.boundaries[added] = boundary
        self.parents += parents.tolist()
        self.size = added.stop

    def retire(self, earliest: int, now: float) -> None:
        """Drop the states before boundary `earliest`, and those before one that is idle `now`."""
        if self.boundaries[self.first] < earliest:
            self.first = int(self.boundaries[: self.size].searchsorted(earliest))
        # The link is free no later than one latency after the last lane.
        idle = (self.states[-1, self.first : self.size] <= now).nonzero()[0]
        if len(idle):
            self.first += int(idle[-1])

    def path(self, index: int) -> list[int]:
        stops = []
        while index:
            stops.append(int(self.boundaries[index]))
            index = self.parents[index]
        return stops[::-1]
