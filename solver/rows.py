"""Chooses the tables of which only the touched rows travel, and plans around them.

Every rank gets every other's rows, so they cost as much as an all-reduce of half their total. A
tied table saves no bytes, but its dense share can leave early and only its rows come last.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import Schedule, Slice, Transfer
from ascwfbp.solver.simulator import simulate
from ascwfbp.solver.workload import Gradient, Workload

LEAST_GAIN = 0.01  # Of compute. For less, a tied table's rows are not worth the bytes they add.


def with_rows(
    plan: Callable[[Workload], Schedule], workload: Workload, network: Network
) -> Schedule:
    """What `plan` makes of the workload as it is sent, with a transfer for each chosen table."""
    tables = {_rows_name(g): g for g in chosen_tables(workload, network)}
    names = {table.name for table in tables.values()}
    found = plan(as_sent(workload, network, names))
    if not tables:
        return found
    last = {name: number for number, t in enumerate(found.transfers) for name in t.tensors}
    transfers = []
    for number, transfer in enumerate(found.transfers):
        others = tuple(part for part in transfer.slices if part.tensor not in tables)
        kind = "all_reduce" if names & {part.tensor for part in others} else transfer.collective
        parts = [replace(transfer, slices=others, collective=kind)] if others else []
        for name, table in tables.items():
            if number == max(last[name], last.get(table.name, 0)):
                lane = (transfer.lane + len(parts)) % found.lanes
                kind = "rows" if table.early_seconds is None else "tied_rows"
                whole = (Slice(table.name, 0, table.bytes),)
                parts.append(Transfer(whole, lane, kind, sent_bytes=table.touched_bytes))
        transfers += parts
    found = replace(found, transfers=tuple(transfers))
    step, bound = simulate(found, workload, network).step_seconds, found.lower_bound_seconds
    return replace(found, step_seconds=step, lower_bound_seconds=bound and min(bound, step))


def chosen_tables(workload: Workload, network: Network) -> list[Gradient]:
    """Those that save more time than a message of their own and the passes over them cost.

    A tied table's share only leaves earlier, which hides none of the processor's part in sending.
    """

    def pays(table: Gradient) -> bool:
        size, saved = _sent_bytes(table, network), network.link(table.bytes) - network.link(0)
        read = table.bytes + 2 * size
        if table.early_seconds is not None:
            has_room = 2 * (table.touched_bytes or 0) <= table.bytes  # For at most half its rows.
            saved -= (workload.send_seconds_per_byte or 0.0) * table.bytes
            saved = min(saved, table.ready_seconds - table.early_seconds) * has_room
            saved -= LEAST_GAIN * workload.compute_seconds
            read += table.bytes  # To take the share from the whole.
        return network.alone(size) + workload.pack_seconds_per_byte * read < saved

    return [g for g in workload.gradients if _sent_bytes(g, network) < g.bytes and pays(g)]


def at_least(workload: Workload, network: Network) -> Workload:
    """For bounds: with each gradient as small and as early as it can travel."""
    if all(gradient.touched_bytes is None for gradient in workload.gradients):
        return workload
    gradients = (
        Gradient(g.name, min(g.bytes, _sent_bytes(g, network)), g.ready_seconds, g.needed_seconds)
        if g.early_seconds is None
        else Gradient(g.name, g.bytes, g.early_seconds, g.needed_seconds)
        for g in workload.gradients
    )
    return replace(workload, gradients=_in_order(gradients))


def as_sent(workload: Workload, network: Network, tables: Container[str] = ()) -> Workload:
    """With the rows of these tables as small all-reduces, and no choice of rows left.

    Planners share out the update by bytes. What the tables lose of it goes ahead of forward,
    since tables are always awaited in `step()`.
    """
    if all(gradient.touched_bytes is None for gradient in workload.gradients):
        return workload
    parts = []
    for g in workload.gradients:
        if g.name not in tables:
            parts.append((g.name, g.bytes, g.ready_seconds, g.needed_seconds))
            continue
        parts += [] if g.early_seconds is None else [(g.name, g.bytes, g.early_seconds, 0.0)]
        parts.append((_rows_name(g), _sent_bytes(g, network), g.ready_seconds, 0.0))
    first = workload.update_seconds * max(1 - sum(p[1] for p in parts) / max(workload.bytes, 1), 0)
    gradients = (
        Gradient(n, size, at + first, need and need + first) for n, size, at, need in parts
    )
    return replace(
        workload,
        gradients=_in_order(gradients),
        forward_seconds=workload.forward_seconds + first,
        update_seconds=workload.update_seconds - first,
    )


def _rows_name(table: Gradient) -> str:
    return f"the rows of {table.name}"


def _in_order(gradients: Iterable[Gradient]) -> tuple[Gradient, ...]:
    return tuple(sorted(gradients, key=lambda gradient: gradient.ready_seconds))


def _sent_bytes(gradient: Gradient, network: Network) -> int:
    touched = gradient.touched_bytes
    return gradient.bytes if touched is None else touched * network.shards // 2
