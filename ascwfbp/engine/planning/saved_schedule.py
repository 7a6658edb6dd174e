"""Fits a schedule, such as one that the user saved, to the job's gradients."""

from __future__ import annotations

import warnings
from dataclasses import replace

import torch

from ascwfbp.engine.config import Config
from ascwfbp.reducer import Entry
from ascwfbp.solver import Schedule, Slice, Transfer
from ascwfbp.solver.shortlist import sharded
from ascwfbp.solver.wire import in_format

FIX = "Use a schedule saved from this model with these options, or leave schedule= out."


def check_names(schedule: Schedule, parameters: dict[str, torch.Tensor]) -> None:
    if unknown := [name for name in schedule.tensor_bytes if name not in parameters]:
        raise ValueError(
            f"The schedule names {len(unknown)} tensor(s) that the optimizer does not have, "
            f"such as {unknown[0]!r}. {FIX}"
        )


def fit(schedule: Schedule, layout: dict[str, Entry], config: Config, strict: bool) -> Schedule:
    """The schedule without the tensors that do not travel, plus a group for those it omits.

    With `strict`, which holds until the job first changes its parameters, it may omit no dense
    one. A plain schedule's groups serve a sharded job too, and a fixed `wire` applies to them all.
    """
    entries = {name: entry for name, entry in layout.items() if not entry.gathered}
    sizes, shard = schedule.tensor_bytes, config.shard
    transfers = []
    for transfer in schedule.transfers:
        if transfer.collective == "rows":
            transfers += _fit_rows(transfer, layout.get(transfer.tensors[0]), shard)
            continue
        if transfer.collective == "tied_rows":
            table = entries.get(transfer.tensors[0])
            if table and table.is_table and not shard and config.compression is None:
                transfers.append(transfer)
            continue
        slices = tuple(part for part in transfer.slices if part.tensor in entries)
        for part in slices:
            template = entries[part.tensor].template
            if sizes[part.tensor] != template.nbytes:
                raise ValueError(
                    f"The schedule has {sizes[part.tensor]} bytes for {part.tensor!r}, "
                    f"but its gradient has {template.nbytes}. {FIX}"
                )
            if part.start_byte % template.element_size():
                raise ValueError(
                    f"The schedule cuts {part.tensor!r} at byte {part.start_byte}, inside a "
                    f"{template.dtype} element. Cut at a multiple of {template.element_size()}."
                )
        if slices:
            transfers.append(replace(transfer, slices=slices))
    omitted = [name for name in entries if name not in sizes]
    if strict and any(entries[name].template.nbytes for name in omitted):
        raise ValueError(
            f"The schedule omits {len(omitted)} of the model's gradients, such as "
            f"{omitted[0]!r}. {FIX}"
        )
    if omitted:
        warnings.warn(
            f"The schedule omits {len(omitted)} gradient(s), such as {omitted[0]!r}. "
            "They travel in one more group at the end.",
            stacklevel=2,
        )
        rest = tuple(Slice(name, 0, entries[name].template.nbytes) for name in omitted)
        transfers.append(Transfer(rest, 0, "reduce_scatter" if schedule.sharded else "all_reduce"))
    fitted = Schedule(tuple(transfers), schedule.strategy)
    if config.fixed_wire:
        fitted = in_format(fitted, config.fixed_wire)
    if fitted.transfers != schedule.transfers:
        schedule = fitted
    return sharded(schedule) if shard and not schedule.sharded else schedule


def with_sparse(schedule: Schedule, layout: dict[str, Entry]) -> Schedule:
    """With a transfer at the end for each sparse gradient that has none."""
    sent = schedule.tensor_bytes
    rows = tuple(
        Transfer((Slice(name, 0, e.template.nbytes),), 0, "rows", sent_bytes=e.rows * e.row_bytes)
        for name, e in layout.items()
        if e.gathered and name not in sent
    )
    return replace(schedule, transfers=schedule.transfers + rows) if rows else schedule


def _fit_rows(transfer: Transfer, entry: Entry | None, shard: bool) -> list[Transfer]:
    """A gradient that no rank has made yet is taken to be dense. A sharded one travels whole."""
    if entry is None:
        return []
    whole = (Slice(entry.name, 0, entry.template.nbytes),)
    if entry.gathered or (entry.is_table and not shard):
        return [replace(transfer, slices=whole)]
    return [Transfer(whole, transfer.lane, algorithm=transfer.algorithm)]
