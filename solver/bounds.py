"""Lower bounds that take no search."""

from __future__ import annotations

import numpy as np

from ascwfbp.solver.network import Curve, Floats, Network
from ascwfbp.solver.workload import Workload


def lower_bound(workload: Workload, network: Network) -> float:
    """A step time that no schedule beats, whatever its slices, order and number of lanes."""
    finish = workload.compute_seconds
    gradients = [gradient for gradient in workload.gradients if gradient.bytes]
    if gradients:
        ready = np.array([gradient.ready_seconds for gradient in gradients])
        sizes = np.array([gradient.bytes for gradient in gradients], dtype=np.float64)
        rest = np.cumsum(sizes[::-1])[::-1]
        # The bytes from gradient i on all cross the link, and none before i is ready.
        drained = ready + network.latency_seconds + least_total(network.link, rest, rest[0])
        finish = max(finish, float(drained.max()), float(ready[-1]) + network.alone(0))
    return finish + workload.update_seconds


def least_total(curve: Curve, sizes: Floats, largest: float) -> Floats:
    """A floor under the summed cost of one or more messages that carry at least `sizes` bytes.

    No message exceeds `largest`. If a line c + r*m with c, r >= 0 lies under the curve, the
    messages cost at least c + r*size together. The steepest lines through the origin and through
    curve(0) are tried: each touches the curve at one of its corners.
    """
    corners, seconds = curve.points_up_to(largest)
    if len(corners) == 1:
        return np.full_like(sizes, seconds[0])
    from_origin = (seconds[1:] / corners[1:]).min()
    from_empty = ((seconds[1:] - seconds[0]) / corners[1:]).min()
    floor: Floats = np.maximum(from_origin * sizes, seconds[0] + from_empty * sizes)
    return floor
