"""The simulator's cycle in closed form, for many layouts at once, and the cost that ranks them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ascwfbp.solver.cycle.grid import Grid
from ascwfbp.solver.network import Floats, Network
from ascwfbp.solver.problem import Indices

Flags = NDArray[np.bool_]
Row = tuple[list[int], list[bool]]

_TIE = 2e-4  # The least charge for a transfer, as a share of the bound.
_MODERATE_GROUPS = 12
_MODERATE_START_UPS = 8


@dataclass(frozen=True)
class Layouts:
    """One layout a row: rising points from 0 to the last, and which groups are deferred.

    The other groups go first, in ready order. The deferred ones follow in order of need, or if
    sharded in its reverse, which the gathers turn round. A shorter row repeats the last point.
    """

    points: Indices
    deferred: Flags

    @classmethod
    def of(cls, rows: list[Row]) -> Layouts:
        width = max(len(deferred) for _, deferred in rows)
        return cls(
            np.array([p + p[-1:] * (width - len(d)) for p, d in rows]),
            np.array([d + [False] * (width - len(d)) for _, d in rows]),
        )

    def row(self, index: int) -> Row:
        count = int(self.points[index].argmax())
        return self.points[index, : count + 1].tolist(), self.deferred[index, :count].tolist()


@dataclass(frozen=True)
class Scores:
    """For each layout: its cycle and cost, and in the order of issue its groups and their lanes."""

    cycle: Floats
    cost: Floats
    order: Indices
    lanes: Indices


class Model:
    def __init__(
        self, grid: Grid, network: Network, shard: bool, group_seconds: float, bound: float
    ) -> None:
        self.grid, self.network, self.shard = grid, network, shard
        workload = grid.workload
        self.share = 0.5 if shard else 1.0
        self.agreed = grid.backward_end + network.alone(0)
        self.update = workload.update_seconds / (network.shards if shard else 1)
        self.update_per_byte = self.update / max(workload.bytes, 1)
        self.pack = workload.pack_seconds_per_byte
        self.tie = _TIE * (bound or 1.0)
        self.group_seconds = max(group_seconds, self.tie)
        start_ups = _MODERATE_START_UPS * max(group_seconds, network.alone(0))
        wire = network.link(workload.bytes)
        fraction = max(1 / _MODERATE_GROUPS, start_ups / wire if wire > start_ups else 1.0)
        self.moderate_bytes = max(workload.bytes * fraction, 1.0)

    def charged_as(self, sizes: Floats) -> Floats:
        """How many transfers a group counts as. Real lanes share the link evenly, so a large
        group holds up the others for longer than the model says: merging must not reward it."""
        return np.maximum(1.0, 2 * sizes / self.moderate_bytes - 1)

    def score(self, layouts: Layouts, lanes: int) -> Scores:
        grid, points = self.grid, layouts.points
        rows = np.arange(len(points))[:, None]
        real = np.diff(points) > 0
        sizes = np.diff(grid.sent[points])
        due = np.minimum.reduceat(grid.needed, points.ravel()).reshape(points.shape)[:, :-1]
        # Of the groups that are needed at the same time, the last to be ready comes back first.
        index, sign = np.arange(real.shape[1]), -1 if self.shard else 1
        late = layouts.deferred & real
        need = np.where(real, np.where(late, sign * due, -np.inf), np.inf)
        order = np.lexsort((np.where(late, -sign * index, index), need))
        ready = grid.ready[points[:, 1:]] + self.pack * sizes
        ready, sizes, due = (values[rows, order] for values in (ready, sizes, due))
        ends, assigned = self._send(ready, sizes, real, lanes)
        if self.shard:
            floor, finish = self._gather(ends.max(axis=1), sizes, due, real, assigned)
        else:
            arrived = ends.argsort(axis=1, kind="stable")
            work = self.update_per_byte * self._completed(points, order[rows, arrived])
            left = work[:, ::-1].cumsum(axis=1)[:, ::-1]
            # The thread idles only when it has nothing to do. So it ends as if it had stood still
            # until some arrival, and then done all the work that depends on that or a later one.
            blocked = np.minimum.accumulate(due[rows, arrived][:, ::-1], axis=1)[:, ::-1]
            finish = (np.sort(ends, axis=1) + left - blocked).max(axis=1)
            floor = np.full(len(points), self.agreed + self.update)

        apart = abs(np.diff(order.argsort(axis=1))) > 1
        splits = (grid.inside[points[:, 1:-1]] * (0.5 + 5 * apart)).sum(axis=1)
        cycle = np.maximum(floor, finish)
        cost = cycle + _TIE / 2 * finish  # On a tie, take the most slack.
        cost += self.group_seconds * (self.charged_as(sizes) * real).sum(axis=1) + self.tie * splits
        cost[sizes.max(axis=1) > grid.max_group_bytes] = np.inf
        return Scores(cycle, cost, order, assigned)

    def _send(
        self, ready: Floats, sizes: Floats, real: Flags, lanes: int, given: Indices | None = None
    ) -> tuple[Floats, Indices]:
        """Each transfer's end and lane: the given one, or else the first that is free."""
        rows = np.arange(len(sizes))
        alone, link = self.network.alone(self.share * sizes), self.network.link(self.share * sizes)
        # A transfer that is not real ends at minus infinity, and holds up none of the real ones.
        ready, alone, link = (np.where(real, x, -np.inf).T.copy() for x in (ready, alone, link))
        free = np.zeros((len(rows), lanes))
        start = link_free = np.zeros(len(rows))
        ends, assigned = np.empty(ready.shape), np.empty(ready.shape, dtype=np.intp)
        for index in range(len(ready)):
            lane = assigned[index] = free.argmin(axis=1) if given is None else given[:, index]
            start = np.maximum(np.maximum(ready[index], free[rows, lane]), start)
            link_free = np.maximum(link_free, start + self.network.latency_seconds) + link[index]
            free[rows, lane] = ends[index] = np.maximum(link_free, start + alone[index])
        return ends.T, assigned.T

    def _gather(
        self, scattered: Floats, sizes: Floats, due: Floats, real: Flags, lanes: Indices
    ) -> tuple[Floats, Floats]:
        """The cycle if the forward never waited, and the least that the gathers allow."""
        begin = np.maximum(scattered, self.agreed)
        sizes, due, real, lanes = sizes[:, ::-1], due[:, ::-1], real[:, ::-1], lanes[:, ::-1]
        issued = begin[:, None] + self.update_per_byte * sizes.cumsum(axis=1)
        ends, _ = self._send(issued, sizes, real, int(lanes.max()) + 1, lanes)
        return begin + self.update, (ends - due).max(axis=1)

    def _completed(self, points: Indices, arrived: Indices) -> Floats:
        """The bytes of the tensors that each arrival completes."""
        grid = self.grid
        count, width = arrived.shape
        rows = np.arange(count)[:, None]
        before, after = grid.edge_before[points], grid.edge_after[points]
        whole = (before[:, 1:] - after[:, :-1]).clip(min=0)
        # A tensor with cuts inside is complete with the latest of the groups around those cuts.
        cuts, rank = points[:, 1:-1], arrived.argsort(axis=1)
        around = np.maximum(rank[:, 1:], rank[:, :-1]) * grid.inside[cuts]
        latest = np.maximum.accumulate(around + width * grid.tensor[cuts], axis=1) % width
        is_last_cut = grid.tensor[points[:, 2:]] > grid.tensor[cuts]
        split = (after - before)[:, 1:-1] * is_last_cut
        added = np.bincount((latest + width * rows).ravel(), split.ravel(), count * width)
        completed: Floats = whole[rows, arrived] + added.reshape(count, width)
        return completed
