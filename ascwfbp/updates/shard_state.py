"""Moves optimizer state between its two forms: whole, by parameter, and sharded, by piece."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from ascwfbp.compat.pages import own_pages, return_holes
from ascwfbp.reducer import Entry, Run
from ascwfbp.updates.shards import Piece, Shards

State = dict[Any, dict[str, Any]]
Target = tuple[int, int, dict[str, Any]]  # A range of a parameter's elements, and its state.
# Beside a parameter of one element, only their names tell these from per-element state.
SCALARS = ("step", "mu_product", "eta", "mu")


def cut_up(state: State, shards: Shards) -> None:
    """Replace whole state, as loaded from a checkpoint, by this rank's pieces of it."""
    for piece in _pieces(shards):
        if piece.entry.parameter in state and not _is_resized(piece.entry):
            old, whole = state.get(piece.weights, {}), state[piece.entry.parameter]
            state[piece.weights] = {
                key: _part_of(piece, key, value, old.get(key)) for key, value in whole.items()
            }
    for entry in shards.buffers.entries:
        state.pop(entry.parameter, None)


@contextlib.contextmanager
def rehousing(state: State, pieces: list[Piece]) -> Iterator[None]:
    """Move the state that the optimizer makes for these pieces meanwhile out of the CPU's heap."""
    new = [p for p in pieces if p.weights.is_cpu and not dict.get(state, p.weights)]
    yield
    for piece in new:
        for key, value in (values := dict.get(state, piece.weights, {})).items():
            if _is_per_element(value):
                values[key] = _moved(value, piece)
    if any(dict.get(state, piece.weights) for piece in new):
        return_holes()


def drop(state: State, shards: Shards, parameter: torch.Tensor) -> None:
    for piece in _pieces(shards):
        if piece.entry.parameter is parameter:
            dict.pop(state, piece.weights, None)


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
    resized = {e.parameter for e in old.buffers.entries if _is_resized(e)}
    pieces = [piece for piece in _pieces(new) if piece.entry.parameter not in resized]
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
    """The state of ranges of elements, copied to `device`, or with none taken out of `state`.

    It moves one message at a time, and new memory is taken as the old is freed.
    """
    lanes, what = shards.lanes, "Gathering the optimizer's state"
    state = dict(state.items())
    cut_up(state, shards)  # This rank may have loaded a checkpoint since its last step.
    outlines = _agree_on_outlines(state, shards, what)
    found: list[dict[str, Any]] = []
    targets: dict[int, list[Target]] = {}
    for entry, start, stop in wanted:
        scalars, _ = outlines.get(id(entry.parameter), ({}, []))
        found.append({key: _placed(v, device or entry.device) for key, v in scalars.items()})
        targets.setdefault(id(entry.parameter), []).append((start, stop, found[-1]))
    entries = shards.buffers.entries
    for group, pieces in zip(shards.buffers.groups, shards.pieces, strict=True):
        for message, runs in zip(group.messages, group.runs, strict=True):
            owners = [id(entries[run.index].parameter) for run in runs]
            mine = [piece for piece in pieces if piece.run.message == runs[0].message]
            staging = own_pages(len(message), message.dtype, message.device)
            for key in sorted({k for owner in owners for k in outlines.get(owner, ({}, []))[1]}):
                group.own(staging, lanes).zero_()
                for piece in mine:
                    if key in (held := state.get(piece.weights, {})):
                        values = held[key] if device else held.pop(key)
                        staging[piece.run.offset :][: piece.run.length].copy_(values)
                if group.is_scattered:
                    lanes.wait(lanes.all_gather(group.lane.exactly(), staging), what)
                for run, owner in zip(runs, owners, strict=True):
                    if key in outlines.get(owner, ({}, []))[1]:
                        _hand_out(staging, run, key, targets.get(owner, []), device)
    return found


def _hand_out(
    staging: torch.Tensor, run: Run, key: str, targets: list[Target], device: str | None
) -> None:
    for start, stop, arrays in targets:
        low, high = max(start, run.start), min(stop, run.start + run.length)
        if low < high:
            if key not in arrays and device:  # It is for the script, which may resize it.
                arrays[key] = staging.new_empty(stop - start, device=device)
            elif key not in arrays:
                arrays[key] = own_pages(stop - start, staging.dtype, staging.device)
            source = staging[run.offset + low - run.start :][: high - low]
            arrays[key][low - start : high - start].copy_(source)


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


def _part_of(piece: Piece, key: str, value: Any, old: Any) -> Any:
    if not torch.is_tensor(value):
        return copy.deepcopy(value)
    if value.shape == piece.entry.template.shape and key not in SCALARS:
        return _moved(piece.of(value), piece)
    return value.to(old.device if torch.is_tensor(old) else value.device, copy=True)


def _moved(values: torch.Tensor, piece: Piece) -> torch.Tensor:
    return own_pages(len(values), values.dtype, piece.weights.device).copy_(values)


def _is_resized(entry: Entry) -> bool:
    return entry.parameter.shape != entry.template.shape


def _is_per_element(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 1


def _pieces(shards: Shards) -> Iterator[Piece]:
    return (piece for pieces in shards.pieces for piece in pieces)
