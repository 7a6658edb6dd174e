"""Lower bounds on the cycle.

The link is taken as a machine that may interrupt a tensor at any byte. After a tensor arrives, the
thread still has its update, the forward from where it is needed, and the update of all bytes yet to
cross. Always carrying the tensor with the most left to do (Jackson's rule) is then optimal.
"""

from __future__ import annotations

import heapq
import math

import numpy as np

from ascwfbp.solver.bounds import least_total, lines_under, lower_bound
from ascwfbp.solver.network import Floats, Network
from ascwfbp.solver.rows import at_least
from ascwfbp.solver.workload import Workload


def cycle_lower_bound(workload: Workload, network: Network) -> float:
    """A cycle that no unsharded schedule beats, whatever its slices, order and lanes."""
    same_step = lower_bound(workload, network)
    update_per_byte = workload.update_seconds / max(workload.bytes, 1)
    workload, network = at_least(workload, network), network.at_best()
    sizes, ready, needed, backward_end = _sent(workload)
    bound = backward_end + network.alone(0) + workload.update_seconds
    if len(sizes):
        tails = update_per_byte * sizes - needed
        for per_message, per_byte in lines_under(network.link, workload.bytes):
            released = ready + network.latency_seconds + per_message
            ends = _most_urgent_first(released, per_byte * sizes, tails)
            drained = ends.max()
            ends = np.maximum(ends, ready + network.alone(0))
            # What has yet to cross the link when a tensor arrives has yet to be updated, too.
            backlog = (drained - np.maximum(ends, released[-1])).clip(min=0)
            share = update_per_byte / per_byte if update_per_byte < per_byte else 1.0
            bound = max(bound, float((ends + tails + share * backlog).max()))
    return min(same_step, bound)


def sharded_lower_bound(workload: Workload, network: Network, overlap: bool) -> float:
    """The same for reduce-scatters, whose gathers only begin when all of them have ended."""
    network = network.at_best()
    sizes, ready, needed, backward_end = _sent(workload)
    scattered = backward_end + network.alone(0)
    rest = workload.update_seconds / network.shards
    if len(sizes):

        def carried(amounts: Floats) -> Floats:
            link = least_total(network.link, amounts / 2, workload.bytes / 2)
            return np.maximum(network.latency_seconds + link, network.alone(0))

        scattered = max(scattered, float((ready + carried(sizes[::-1].cumsum()[::-1])).max()))
        order = needed.argsort()
        late = carried(sizes[order].cumsum()) - (needed[order] if overlap else 0.0)
        rest = max(rest, float(late.max()))
    return scattered + rest


def _sent(workload: Workload) -> tuple[Floats, Floats, Floats, float]:
    """Sizes, ready and needed times of the gradients that every schedule sends; backward's end."""
    ready, needed, backward_end = workload.within_cycle()
    sizes = np.array([gradient.bytes for gradient in workload.gradients], dtype=np.float64)
    return sizes[sizes > 0], ready[sizes > 0], needed[sizes > 0], backward_end


def _most_urgent_first(released: Floats, seconds: Floats, tails: Floats) -> Floats:
    """When each tensor ends on a link that always carries the one with the longest tail.

    This is Jackson's preemptive rule. No order gets the k most urgent across sooner, for any k.
    """
    ends = np.zeros(len(seconds))
    left, releases = seconds.tolist(), [*released.tolist(), math.inf]
    waiting: list[tuple[float, int]] = []
    for index, tail in enumerate(tails.tolist()):
        heapq.heappush(waiting, (-tail, index))
        now, interrupted = releases[index : index + 2]
        while waiting and now + left[waiting[0][1]] <= interrupted:
            _, done = heapq.heappop(waiting)
            ends[done] = now = now + left[done]
        if waiting:
            left[waiting[0][1]] -= interrupted - now
    return ends
