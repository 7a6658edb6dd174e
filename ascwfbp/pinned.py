"""Fits a schedule that the user gave to the job's gradients."""

from __future__ import annotations

import warnings

import torch

from ascwfbp.reducer import Entry
from ascwfbp.solver import Schedule, Slice, Transfer

FIX = "Use a schedule saved from this model with these options, or leave schedule= out."


def check_names(schedule: Schedule, parameters: dict[str, torch.Tensor]) -> None:
    if unknown := [name for name in schedule.tensor_bytes if name not in parameters]:
        raise ValueError(
            f"The schedule names {len(unknown)} tensor(s) that the optimizer does not have, "
            f"such as {unknown[0]!r}. {FIX}"
        )


def complete(schedule: Schedule, entries: dict[str, Entry]) -> Schedule:
    """The schedule without the tensors that do not travel, plus a group for those it omits."""
    sizes = schedule.tensor_bytes
    transfers = []
    for transfer in schedule.transfers:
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
            transfers.append(Transfer(slices, transfer.lane))
    omitted = [name for name in entries if name not in sizes]
    if omitted:
        warnings.warn(
            f"The schedule omits {len(omitted)} gradient(s), such as {omitted[0]!r}. "
            "They travel in one more group at the end.",
            stacklevel=2,
        )
        transfers.append(Transfer(tuple(Slice(n, 0, entries[n].template.nbytes) for n in omitted)))
    if tuple(transfers) == schedule.transfers:
        return schedule
    return Schedule(tuple(transfers), schedule.strategy)
