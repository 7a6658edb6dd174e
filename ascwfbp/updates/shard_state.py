"""Moves optimizer state between its two forms: whole, by parameter, and sharded, by piece."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from ascwfbp.reducer import Entry
from ascwfbp.updates.shards import Piece, Shards

State = dict[Any, dict[str, Any]]
# Beside a parameter of one element, only their names tell these from per-element state.
SCALARS = ("step", "mu_product", "eta", "mu")


def cut_up(state: State, shards: Shards) -> None:
    """Replace whole state, as loaded from a checkpoint, by this rank's pieces of it."""
    for piece in _pieces(shards):
        if whole := state.get(piece.entry.parameter):
            shape = piece.entry.template.shape
            state[piece.weights] = {
                key: piece.of(value).clone()
                if torch.is_tensor(value) and value.shape == shape and key not in SCALARS
                else copy.deepcopy(value)
                for key, value in whole.items()
            }
    for entry in shards.buffers.entries:
        state.pop(entry.parameter, None)


def consolidate(state: State, shards: Shards) -> State:
    """A collective. The state as the plain optimizer has it, in the CPU's memory."""
    entries = shards.buffers.entries
    flat = _collect(state, shards, [(e, 0, e.template.numel()) for e in entries], "cpu")
    whole: State = {}
    for entry, values in zip(entries, flat, strict=True):
        form = entry.template.shape, entry.template.stride()
        if values:
            whole[entry.parameter] = {
                key: value.as_strided(*form) if _is_per_element(value) else value
                for key, value in values.items()
            }
    pieces = {id(piece.weights) for piece in _pieces(shards)}
    return whole | {key: held for key, held in state.items() if held and id(key) not in pieces}


def hand_over(state: State, old: Shards, new: Shards) -> None:
    """A collective. Give the state to the ranks that own it under another schedule."""
    pieces = list(_pieces(new))
    wanted = [(p.entry, p.run.start, p.run.start + p.run.length) for p in pieces]
    found = _collect(state, old, wanted, None)
    for piece in _pieces(old):
        state.pop(piece.weights, None)
    for piece, values in zip(pieces, found, strict=True):
        if values:
            state[piece.weights] = values


def _collect(
    state: State, shards: Shards, wanted: list[tuple[Entry, int, int]], device: str | None
) -> list[dict[str, Any]]:
    """The state of ranges of elements. One message at a time, to keep the saving in memory."""
    lanes, what = shards.lanes, "Gathering the optimizer's state"
    state = dict(state)
    cut_up(state, shards)  # This rank may have loaded a checkpoint since its last step.
    outlines = _agree_on_outlines(state, shards, what)
    found: list[dict[str, Any]] = []
    targets: dict[int, list[tuple[int, int, dict[str, Any]]]] = {}
    for entry, start, stop in wanted:
        scalars, keys = outlines.get(id(entry.parameter), ({}, []))
        dtype, place = entry.template.dtype, device or entry.device
        arrays = {key: torch.empty(stop - start, dtype=dtype, device=place) for key in keys}
        found.append({key: _placed(value, place) for key, value in scalars.items()} | arrays)
        targets.setdefault(id(entry.parameter), []).append((start, stop, arrays))
    entries = shards.buffers.entries
    for group, pieces in zip(shards.buffers.groups, shards.pieces, strict=True):
        for message, runs in zip(group.messages, group.runs, strict=True):
            owners = [id(entries[run.index].parameter) for run in runs]
            mine = [piece for piece in pieces if piece.run.message == runs[0].message]
            for key in sorted({k for owner in owners for k in outlines.get(owner, ({}, []))[1]}):
                staging = torch.zeros_like(message)
                for piece in mine:
                    if (values := state.get(piece.weights, {}).get(key)) is not None:
                        staging[piece.run.offset :][: piece.run.length].copy_(values)
                lanes.wait(lanes.all_gather(group.weights_lane, staging), what)
                for run, owner in zip(runs, owners, strict=True):
                    for start, stop, arrays in targets.get(owner, ()):
                        low, high = max(start, run.start), min(stop, run.start + run.length)
                        if low < high and key in arrays:
                            source = staging[run.offset + low - run.start :][: high - low]
                            arrays[key][low - start : high - start].copy_(source)
    return found


def _agree_on_outlines(
    state: State, shards: Shards, what: str
) -> dict[int, tuple[dict[str, Any], list[str]]]:
    """By each parameter's id: its scalars, and the keys of its per-element state."""
    mine = {}
    for piece in _pieces(shards):
        if values := state.get(piece.weights):
            keys = [key for key, value in values.items() if _is_per_element(value)]
            scalars = {key: _portable(value) for key, value in values.items() if key not in keys}
            mine[piece.run.index] = scalars, keys
    entries = shards.buffers.entries
    # State may hold any object. As in Horovod and DDP, a job's ranks trust each other.
    parts = map(pickle.loads, shards.lanes.gather(pickle.dumps(mine), what))
    return {id(entries[i].parameter): outline for part in parts for i, outline in part.items()}


def _portable(value: Any) -> Any:
    """A tensor as (number, type, whether it was on a GPU), since ranks have different GPUs."""
    return (value.item(), value.dtype, value.is_cuda) if torch.is_tensor(value) else [value]


def _placed(value: Any, device: str | torch.device) -> Any:
    if isinstance(value, list):
        return copy.deepcopy(value[0])
    number, dtype, on_gpu = value
    return torch.tensor(number, dtype=dtype, device=device if on_gpu else "cpu")


def _is_per_element(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 1


def _pieces(shards: Shards) -> Iterator[Piece]:
    return (piece for pieces in shards.pieces for piece in pieces)
