"""A dynamic program on a simpler model, whose best layouts the search starts from.

The lanes count as one link. Walking the gradients in ready order builds the early groups from the
first, and the deferred groups or the gathers from the last. So a state has four numbers: when the
early groups leave the link free; the tail, which is how far the deferred ones put the end of the
cycle beyond that; the time to update those; and the charge for the groups so far.
"""

from __future__ import annotations

import numpy as np

from ascwfbp.solver.cycle.model import Layouts, Model
from ascwfbp.solver.network import Floats
from ascwfbp.solver.problem import Indices

_POINTS = 96
_WIDTH = 10
_RESULTS = 40


def sketch(model: Model, lanes: int, group_seconds: float) -> Layouts:
    grid, network = model.grid, model.network
    points = grid.sample(_POINTS)
    sent = grid.sent[points]
    needed = np.minimum.reduceat(grid.needed, points)[:-1]
    latest_need = np.maximum.accumulate(needed[::-1])[::-1]
    latency = network.latency_seconds if lanes > 1 else 0.0

    states = np.zeros((4, len(points) * _WIDTH))
    states[1, 0] = -latest_need[0]
    at = np.zeros(states.shape[1], dtype=np.intp)
    parents, deferred = [0], [False]
    for stop in range(1, len(points)):
        low = int(sent.searchsorted(sent[stop] - grid.max_group_bytes))
        first = int(at[: len(parents)].searchsorted(low))
        live = slice(first, len(parents))
        sizes = sent[stop] - sent[low:stop]
        link = network.link(model.share * sizes)
        whole = np.maximum(network.alone(model.share * sizes), network.latency_seconds + link)
        groups = [
            np.maximum(link, whole / lanes),
            grid.ready[points[stop]] + model.pack * sizes + latency,
            np.minimum.accumulate(needed[low:stop][::-1])[::-1],
            model.update_per_byte * sizes,
            group_seconds * model.charged_as(sizes),
        ]
        busy, ready, due, update, charge = np.array(groups)[:, at[live] - low]
        free, tail, updates, charged = states[:, live]
        charged = charged + charge
        sent_now = np.maximum(free, ready) + busy
        last = stop == len(points) - 1
        if model.shard:
            tail = busy + np.maximum(tail, -due) + last * update
            after = np.array([sent_now, tail, updates, charged])
        else:
            longer = busy + np.maximum(tail, updates + update - due)
            after = np.array([np.maximum(free, last * ready), longer, updates + update, charged])
            if not last:
                after = np.hstack([after, [sent_now, tail, updates, charged]])
        if last:
            picks = (after[0] + after[1] + after[3]).argsort(kind="stable")[:_RESULTS]
        else:
            # Time that no later group can use is worth nothing.
            after[0] = np.maximum(after[0], grid.ready[points[stop + 1]] + latency)
            after[1] = np.maximum(after[1], after[2] - latest_need[stop])
            picks = _front(after)
            added = slice(live.stop, live.stop + len(picks))
            states[:, added], at[added] = after[:, picks], stop
        parents += (first + picks % len(busy)).tolist()
        deferred += ((picks < len(busy)) & (not model.shard)).tolist()

    rows = []
    for state in range(live.stop, len(parents)):
        path, flags = [grid.last], []
        while state:
            flags.append(deferred[state])
            state = parents[state]
            path.append(int(points[at[state]]))
        rows.append((path[::-1], flags[::-1]))
    return Layouts.of(rows)


def _front(states: Floats) -> Indices:
    """Some states, spread over those in which a link that is free later buys a shorter tail."""
    free, rest = states[0], states[1] + states[3]
    order = np.lexsort((rest, free))
    best = np.minimum.accumulate(rest[order])
    front: Indices = order[np.append(True, best[1:] < best[:-1])]
    if len(front) <= _WIDTH:
        return front
    bands = ((free[front] - free[front[0]]) / np.ptp(free[front]) * (_WIDTH - 2)).astype(np.intp)
    bands[0] = -1
    by_band = np.lexsort(((free + rest)[front], bands))
    firsts: Indices = by_band[np.append(True, np.diff(bands[by_band]) > 0)]
    return front[firsts]
