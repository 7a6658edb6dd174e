"""Regions as the arrays that the estimators read. Views vanish, as they cost nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ascwfbp.profiler.operators.records import Region
from ascwfbp.profiler.operators.table import APART, TRAITS, table_of

FEATURES = TRAITS + 8
EDGE_TYPES = 7  # Three ways, in both directions, and an operator to itself.

# The columns of `Batch.times`, all in seconds. Those for loops are 0 for a library call.
# Masks have their own, since Inductor's CPU loops are far slower to store and load them.
LOOP, TRAFFIC, ARITHMETIC, MASK_STORES, MASK_LOADS, BUFFERS, LAUNCH, CALL, OPAQUE = range(9)


class Batch(NamedTuple):
    """The operators of several regions, in NumPy's arrays or, for training, in torch's."""

    features: Any
    names: Any
    times: Any
    region: Any  # Of each operator.
    sender: Any
    receiver: Any  # In rising order.
    edge_type: Any
    launch_seconds: Any  # Of each region.


def batch_of(regions: Sequence[Region]) -> Batch:
    return joined([_described(region) for region in regions])


def joined(batches: Sequence[Batch]) -> Batch:
    """Of batches that hold one region each."""
    if len(batches) == 1:
        return batches[0]
    whole = Batch(*map(np.concatenate, zip(*batches, strict=True)))
    sizes = [len(batch.names) for batch in batches]
    shift = np.repeat(np.cumsum(sizes) - sizes, [len(batch.sender) for batch in batches])
    return whole._replace(
        region=np.repeat(np.arange(len(batches)), sizes),
        sender=whole.sender + shift,
        receiver=whole.receiver + shift,
    )


def totals(batch: Batch, values: Any) -> Any:
    """The sum over each region's operators."""
    return np.bincount(batch.region, values, len(batch.launch_seconds))


def _described(region: Region) -> Batch:
    graph, table = region.graph, table_of(region.graph)
    inside = np.zeros(table.inputs + 1, bool)
    inside[[graph.positions[name] for name in region.members]] = True
    leaves = np.zeros_like(inside)
    leaves[table.maker[[graph.positions[name] for name in region.outputs]]] = True
    present = inside & table.works
    rows = np.flatnonzero(present)
    local = np.cumsum(present) - 1
    count = len(rows)

    reads = np.flatnonzero(inside[table.reader])
    reader, maker, way = local[table.reader[reads]], table.read_maker[reads], table.way[reads]
    inner = inside[table.source[reads]] & present[maker]
    fused = inner & (way != APART)
    size, load = table.read_bytes[reads], table.load[reads]
    sharers = np.bincount(load, ~fused)[load]
    share = ~fused * size / np.maximum(sharers, 1)
    loaded = np.bincount(reader, share, count)
    masks_loaded = np.bincount(reader, share * table.reads_mask[reads], count)
    stores = leaves | table.reduces
    stores[maker[inner & ~fused]] = True

    loop, opaque, seconds = table.fusible[rows], table.opaque[rows], table.seconds[rows]
    launch, per_byte = graph.machine.launch_seconds, graph.machine.seconds_per_byte
    stored = stores[rows]
    traffic = (loaded + stored * table.bytes[rows]) * per_byte
    context = np.array(
        [
            loaded / (1 + np.bincount(reader, size, count)),
            stored,
            stored & table.mask[rows],
            masks_loaded > 0,
            leaves[rows],
            np.bincount(reader, fused, count),
            np.log1p(np.bincount(local[maker[fused]], minlength=count)),
            np.log((launch + traffic) / (launch + seconds)),
        ],
        np.float32,
    )
    times = np.array(
        [
            loop * seconds,
            loop * traffic,
            loop * table.flops[rows] * per_byte,
            loop * stored * table.mask[rows] * table.bytes[rows] * per_byte,
            loop * masks_loaded * per_byte,
            loop * stored * launch,
            ~opaque * launch,
            (~loop & ~opaque) * seconds,
            opaque * seconds,
        ]
    )

    # A library call hears from no neighbour, so it costs the same in every region.
    ends, selves = (local[maker[inner]], reader[inner]), np.arange(count)
    sender, receiver = np.concatenate([*ends, selves]), np.concatenate([*ends[::-1], selves])
    edge_type = np.concatenate([1 + way[inner], 4 + way[inner], 0 * selves])
    edges = np.flatnonzero(loop[receiver] | (edge_type == 0))
    edges = edges[np.argsort(receiver[edges], kind="stable")]
    return Batch(
        np.hstack([table.traits[rows], (context * loop).T]),
        table.name[rows],
        times.T,
        0 * selves,
        sender[edges],
        receiver[edges],
        edge_type[edges],
        np.array([launch if count else 0.0]),
    )
