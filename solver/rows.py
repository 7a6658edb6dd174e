"""Chooses the tables of which only the touched rows travel, and plans around them.

Every rank gets every other's rows, so they cost as much as an all-reduce of half their total.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule, Slice, Transfer
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.workload import Gradient, Workload


def with_rows(
    plan: Callable[[Workload], Schedule], workload: Workload, network: Network
) -> Schedule:
    """What `plan` makes of the workload as it is sent, with a transfer for each chosen table."""
    tables = {g.name: g for g in chosen_tables(workload, network)}
    found = plan(as_sent(workload, network, tables))
    if not tables:
        return found
    last = {name: number for number, t in enumerate(found.transfers) for name in t.tensors}
    transfers = []
    for number, transfer in enumerate(found.transfers):
        others = tuple(part for part in transfer.slices if part.tensor not in tables)
        parts = [replace(transfer, slices=others)] if others else []
        for table in (tables[n] for n in transfer.tensors if n in tables and last[n] == number):
            lane = (transfer.lane + len(parts)) % found.lanes
            whole = (Slice(table.name, 0, table.bytes),)
            parts.append(Transfer(whole, lane, "rows", sent_bytes=table.touched_bytes))
        transfers += parts
    found = replace(found, transfers=tuple(transfers))
    step, bound = simulate(found, workload, network).step_seconds, found.lower_bound_seconds
    return replace(found, step_seconds=step, lower_bound_seconds=bound and min(bound, step))


def chosen_tables(workload: Workload, network: Network) -> list[Gradient]:
    """Those that save more of the link than a message of their own and two more passes cost."""

    def pays(table: Gradient) -> bool:
        size = _sent_bytes(table, network)
        passes = workload.pack_seconds_per_byte * (table.bytes + 2 * size)
        return network.alone(size) + passes < network.link(table.bytes) - network.link(0)

    return [g for g in workload.gradients if _sent_bytes(g, network) < g.bytes and pays(g)]


def at_least(workload: Workload, network: Network) -> Workload:
    """For bounds: with each gradient as small as it can travel."""
    if all(gradient.touched_bytes is None for gradient in workload.gradients):
        return workload
    gradients = (
        replace(g, bytes=min(g.bytes, _sent_bytes(g, network))) for g in workload.gradients
    )
    return replace(workload, gradients=tuple(gradients))


def as_sent(workload: Workload, network: Network, tables: Container[str] = ()) -> Workload:
    """With these tables as small all-reduces, and no choice of rows left.

    Planners share out the update by bytes. What the tables lose of it goes ahead of forward,
    since rows are always awaited in `step()`.
    """
    if all(gradient.touched_bytes is None for gradient in workload.gradients):
        return workload
    sizes = [_sent_bytes(g, network) if g.name in tables else g.bytes for g in workload.gradients]
    first = workload.update_seconds * (1 - sum(sizes) / max(workload.bytes, 1))
    gradients = tuple(
        Gradient(
            g.name, size, g.ready_seconds + first, (g.needed_seconds + first) * (size == g.bytes)
        )
        for g, size in zip(workload.gradients, sizes, strict=True)
    )
    return replace(
        workload,
        gradients=gradients,
        forward_seconds=workload.forward_seconds + first,
        update_seconds=workload.update_seconds - first,
    )


def _sent_bytes(gradient: Gradient, network: Network) -> int:
    touched = gradient.touched_bytes
    return gradient.bytes if touched is None else touched * network.shards // 2
