"""Lower bounds that take no search."""

from __future__ import annotations

import numpy as np

from ascwfbp.solver.network import Curve, Floats, Network
from ascwfbp.solver.rows import at_least
from ascwfbp.solver.workload import Workload


def lower_bound(workload: Workload, network: Network) -> float:
    """A step time that no schedule beats, whatever its slices, order and number of lanes."""
    workload, network = at_least(workload, network), network.at_best()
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
    """A floor under the summed cost of one or more messages that carry at least `sizes` bytes."""
    floor: Floats = np.maximum(*(c + r * sizes for c, r in lines_under(curve, largest)))
    return floor


def lines_under(curve: Curve, largest: float) -> list[tuple[float, float]]:
    """Two pairs c, r >= 0 such that c + r*m lies under the curve, up to `largest` bytes.

    Messages of m bytes in all then cost at least c + r*m together. These are the steepest lines
    through the origin and through curve(0): each touches the curve at one of its corners.
    """
    corners, seconds = curve.points_up_to(largest)
    return [
        (c, float(min((seconds[1:] - c) / corners[1:], default=0.0)))
        for c in (0.0, float(seconds[0]))
    ]
