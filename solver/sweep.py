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
_BOUNDARY_WORK = 3000
_PICK_WORK = 600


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
    width: int,
    cutoff_seconds: float,
    *,
    relax: bool = False,
    cuts: list[int] | None = None,
    max_work: float = math.inf,
) -> Sweep:
    """Look for the best plan with a step of at most `cutoff_seconds`, cut only at `cuts`."""
    complete = cuts is None
    cuts = cuts or list(range(1, problem.count + 1))
    deadline = cutoff_seconds - problem.update + problem.noise * 100
    pool = _Pool(lanes)
    # A group that begins at boundary i and ends at j delays everything from i on until j is ready.
    latest_ready = deadline - problem.latency - problem.link_left
    in_time = np.searchsorted(latest_ready, problem.ready).clip(problem.earliest).tolist()
    work = 0
    stops, finish = None, math.inf
    for stop in cuts:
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
        np.maximum(after[1:], problem.ready[stop + 1], out=after[1:])
        np.maximum(after[0], after[1] + problem.latency, out=after[0])
        lane_time = after[1:].sum(axis=0)
        viable = after[0] <= deadline - problem.link_left[stop]
        viable &= after[-1] <= deadline
        viable &= lane_time <= lanes * deadline - problem.lane_left[stop]
        parents = viable.nonzero()[0]
        if len(parents):
            score = (lane_time + _LINK_WEIGHT * lanes * after[0])[parents]
            front = _front(after.take(parents, axis=1), score, width, problem.noise, relax)
            pool.add(front.states, parents[front.picks] + pool.first, stop, problem.sent[stop])
            complete &= relax or front.whole
            work += front.work
    bound = min(cutoff_seconds, max(finish, problem.compute) + problem.update) if complete else 0.0
    return Sweep(pool.states[:, : pool.size], pool.boundaries[: pool.size], stops, bound, work)


_LINK_WEIGHT = 4.0


@dataclass(frozen=True)
class _Front:
    states: Floats
    picks: list[int]
    whole: bool
    work: int


def _front(states: Floats, score: Floats, width: int, noise: float, relax: bool) -> _Front:
    """The undominated states by rising score. The score rises with every time, and is consumed."""
    picks: list[int] = []
    slackened = states + noise
    while True:
        best = int(score.argmin())
        if (whole := score[best] == math.inf) or len(picks) == width:
            break
        picks.append(best)
        score[(slackened >= states[:, best, None]).all(axis=0)] = math.inf
    kept = states.take(picks, axis=1)
    if relax and not whole:
        rest = states[:, score < math.inf]
        # Each surplus state joins the kept one that it drags down least.
        drag = (kept[:, :, None] - rest[:, None, :]).max(axis=0)
        np.minimum.at(kept.T, drag.argmin(axis=0), rest.T)
    return _Front(kept, picks, bool(whole), len(picks) * (_PICK_WORK + states.size // 8))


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
