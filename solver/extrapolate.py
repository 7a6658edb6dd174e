"""Workloads and networks that were not measured, worked out from ones that were."""

from __future__ import annotations

from dataclasses import replace

from ascwfbp.solver.network import Curve, Network, scaled_curve
from ascwfbp.solver.workload import Workload


def ring_traffic(ranks: int) -> float:
    """The bytes that each rank sends for one byte of a ring all-reduce."""
    return 2 * (ranks - 1) / ranks


def with_ranks(network: Network, measured: int, ranks: int) -> Network:
    """More or fewer hosts of the same size. If the ranks do not fill several, only a ring."""
    ring = _longer_ring(network.for_algorithm("auto"), measured, ranks)
    if (way := network.by_hosts) is None:
        return ring
    hosts, rest = divmod(ranks, measured // way.hosts)
    if rest or hosts < 2:
        return ring
    return ring.with_hosts(hosts, _longer_ring(network.for_algorithm("hosts"), way.hosts, hosts))


def _longer_ring(network: Network, measured: int, ranks: int) -> Network:
    """On the same links: its start-up grows with its hops, and the rest with its traffic."""
    hops, traffic = (ranks - 1) / (measured - 1), ring_traffic(ranks) / ring_traffic(measured)
    alone, link = (scaled_curve(curve, hops, traffic) for curve in (network.alone, network.link))
    return Network(network.latency_seconds * hops, alone, link, ranks)


def with_per_byte(network: Network, seconds_per_byte: float) -> Network:
    """The same start-up, and this cost for a byte of the largest messages.

    A faster link shrinks all but the start-up. A slower one adds its extra time for each byte:
    to multiply would also multiply the software's overheads, which a fast link's curve is made of.
    """
    old = network.alone.last_slope
    factor = min(seconds_per_byte / old, 1.0) if old else 1.0
    extra = max(seconds_per_byte - old, 0.0)

    def scale(curve: Curve, share: float) -> Curve:
        first = curve.seconds[0]
        sizes = sorted({0, *curve.bytes, 2 * curve.bytes[-1] + 1})
        seconds = (first + (curve(size) - first) * factor + share * extra * size for size in sizes)
        return Curve(tuple(sizes), tuple(seconds))

    def change(way: Network) -> Network:
        alone, link = (scale(c, c.last_slope / old if old else 1.0) for c in (way.alone, way.link))
        return replace(way, alone=alone, link=link)

    return network.changed(change)


def with_share(network: Network, share: float) -> Network:
    """Each message costs what that share of it did."""

    def stretch(curve: Curve) -> Curve:
        return Curve(tuple(round(size / share) for size in curve.bytes), curve.seconds)

    return network.changed(
        lambda way: replace(way, alone=stretch(way.alone), link=stretch(way.link))
    )


def with_backward(workload: Workload, factor: float) -> Workload:
    """Backward takes so many times as long."""

    def later(seconds: float) -> float:
        return seconds + max(seconds - workload.forward_seconds, 0.0) * (factor - 1)

    gradients = tuple(
        replace(
            g,
            ready_seconds=later(g.ready_seconds),
            early_seconds=g.early_seconds and later(g.early_seconds),
        )
        for g in workload.gradients
    )
    backward = workload.backward_seconds * factor
    return replace(workload, gradients=gradients, backward_seconds=backward)


def with_batch(workload: Workload, factor: float) -> Workload:
    """Forward, backward and the touched rows grow with the batch. The update does not."""
    gradients = tuple(
        replace(
            g,
            ready_seconds=g.ready_seconds * factor,
            needed_seconds=g.needed_seconds * factor,
            early_seconds=g.early_seconds and g.early_seconds * factor,
            touched_bytes=g.touched_bytes and min(round(g.touched_bytes * factor), g.bytes),
        )
        for g in workload.gradients
    )
    return replace(
        workload,
        gradients=gradients,
        forward_seconds=workload.forward_seconds * factor,
        backward_seconds=workload.backward_seconds * factor,
    )
