"""Checks in every step that the ranks still have the same weights and optimizer settings.

Each vote carries cheap signs: a digest of the settings, a digest of which weights were written
out of turn, and a sample of the weights. Only a bad sign leads to comparing everything.
"""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ascwfbp.base.errors import MismatchError, name_ranks
from ascwfbp.compat import torch_private, withheld
from ascwfbp.compat.data_attribute import DataUses
from ascwfbp.compat.devices import Fetch
from ascwfbp.engine.fingerprints import PHASES, fingerprint
from ascwfbp.engine.voting.message import Array
from ascwfbp.engine.voting.settler import Digests
from ascwfbp.lanes import Lanes
from ascwfbp.safeguards import neighbours
from ascwfbp.safeguards.masters import Masters, require_copied_alike
from ascwfbp.safeguards.row_limits import RowLimits

PERIOD = 4  # Steps from one sample to the next, which is taken somewhere else.
FIRST_STEPS = 8  # Each of these has a sample, since most scripts that part do so at once.
WHOLE_PERIOD = 32  # Once in so many visits, the sample is of sums over a whole tensor.
MOST_SAMPLED = 128  # More tensors than this take turns.
# Writes that are unusual on all ranks alike are seldom a fault, and some scripts have them in every
# step. So they get a few comparisons, and then one in so many steps.
SPARE_COMPARISONS, SPARE_PERIOD = 4, 128
RUN = 128
TOLERANCE = 1e-4
NOT_SETTINGS = ("params", "foreach", "fused", "capturable")
WHAT = "Comparing the weights"
UNSENT = (
    "Call ascwfbp.broadcast_parameters(model) after building, loading or extending the model. "
    "Pass named_parameters, if ranks list them in different orders."
)
PARTED = (
    "It agreed earlier, so clip and edit alike on all ranks. After loading on one, call "
    "ascwfbp.broadcast_parameters(model) and broadcast_optimizer_state(optimizer). Gradients "
    "outside the optimizer, and second derivatives, are each rank's own: clip only the "
    "optimizer's parameters, or all-reduce the others before they enter a norm or an update."
)


class Replicas:
    """An engine's witness."""

    def __init__(
        self,
        weights: Callable[[], dict[str, torch.Tensor]],
        settings: Callable[[], tuple[list[dict[str, Any]], Sequence[str]]],
    ) -> None:
        """`settings` gives the parameter groups, and which of their keys the update reads."""
        self._find_weights, self._find_settings = weights, settings
        self.masters = Masters()
        self.may_part = False  # Whether the script means the weights to differ.
        self.reset()

    def reset(self) -> None:
        self.suspect = True
        self.freeze_alike = True  # In the last step that all took. A script may mean it otherwise.
        self._limits = RowLimits()
        self._sampled: list[torch.Tensor] = []  # In the last turn.
        self._turn = self._samples = 0
        self._runs: list[tuple[list[int], list[int], Fetch]] = []
        self._spare = float(SPARE_COMPARISONS)
        self._follow([])

    def digests(self) -> tuple[int, ...]:
        """Of the settings, the weights written more or less often than usual, and those frozen."""
        tensors = self._tensors
        with torch_private.without_subclasses():
            addresses = map(torch.Tensor.data_ptr, withheld.contents_of(tensors))
            marks = [*map(torch_private.version, tensors), *addresses]
            trains = bytes(map(operator.attrgetter("requires_grad"), tensors))
        self._now = np.concatenate([np.array(marks, np.int64), self._uses.counts()])
        unusual = np.flatnonzero(self._written() != self._changes)
        return tuple(map(zlib.crc32, (repr(self._settings()).encode(), unusual.tobytes(), trains)))

    def sample(self) -> Array:
        """Summed over the ranks, it gives each run's variance between them, and its size."""
        sample = np.zeros((3, len(self._sampled)))
        for slots, lengths, fetch in self._runs:
            values = np.nan_to_num(fetch.result().double().numpy(), posinf=0, neginf=0)
            starts = np.cumsum([0, *lengths[:-1]])
            mixed = np.add.reduceat(values * _weights_for(len(values)), starts)
            sample[:, slots] = mixed, mixed**2, np.add.reduceat(values**2, starts)
        return sample.ravel()

    def align(self, lanes: Lanes, joined: bool) -> None:
        self._limits.align(lanes, joined)

    def judge(self, lanes: Lanes, step: int, digests: Digests, sums: Array) -> None:
        active, columns = list(digests), zip(*digests.values(), strict=True)
        settings, writes, frozen = (len(set(column)) > 1 for column in columns)
        if settings:
            self._compare_settings(lanes, active)
        if len(active) == lanes.size:
            self.freeze_alike = not frozen
        if self.may_part or len(active) == 1:
            return
        self._spare = min(self._spare + 1 / SPARE_PERIOD, SPARE_COMPARISONS)
        if digests[active[0]][1] and not (writes or self.suspect) and self._spare >= 1:
            self._spare, writes = self._spare - 1, True
        self.suspect |= writes
        if self._sampled:
            self.suspect |= self._are_apart(sums, len(active), step)
        self._changes, self._marks = self._written(), self._now
        if self.suspect:
            self._compare_weights(lanes, active, step)
        self._turn += 1
        self._sampled, self._runs = [], []
        if self._turn <= FIRST_STEPS or self._turn % PERIOD == 0:
            self._take_sample()

    def _are_apart(self, sums: Array, ranks: int, step: int) -> bool:
        mixed, squares, sizes = sums.reshape(3, -1) / ranks
        types = [tensor.dtype for tensor in self._sampled]
        limits = {dtype: _tolerance(dtype, step) ** 2 for dtype in set(types)}
        allowed = sizes * [limits[dtype] for dtype in types] + 1e-13 * squares
        return bool(((squares - mixed**2) * ranks > allowed).any())

    def _written(self) -> NDArray[np.int64]:
        changes: NDArray[np.int64] = self._now - self._marks
        addresses = changes.reshape(3, -1)[1]
        addresses[:] = addresses != 0
        return changes

    def _follow(self, tensors: list[torch.Tensor]) -> None:
        """A tensor's marks are its version, its address and the uses of its `.data`."""
        self._tensors, self._uses = tensors, DataUses(tensors)
        self._marks = self._now = self._changes = np.zeros(3 * len(tensors), np.int64)

    @torch.no_grad()
    def _take_sample(self) -> None:
        """It is read in the next vote, so that no step waits for a GPU."""
        runs: dict[torch.device, dict[int, torch.Tensor]] = {}
        turns = -(-len(self._tensors) // MOST_SAMPLED) or 1
        visit, first = divmod(self._samples, turns)
        self._samples += 1
        self._sampled = self._tensors[first::turns]
        for slot, tensor in enumerate(self._sampled):
            if count := tensor.numel():
                runs.setdefault(tensor.device, {})[slot] = _run(tensor, count, visit)
        self._runs = [
            (list(found), [run.numel() for run in found.values()], Fetch(_joined(found.values())))
            for found in runs.values()
        ]

    def _settings(self) -> list[dict[str, Any]]:
        groups, keys = self._find_settings()
        keys = [key for key in keys if key not in NOT_SETTINGS]
        return [{key: _plain(group.get(key)) for key in keys} for group in groups]

    def _compare_settings(self, lanes: Lanes, active: list[int]) -> None:
        (first, *others), rows = active, lanes.pool(self._settings(), "Comparing the settings")
        for rank in others:
            for number, (ours, theirs) in enumerate(zip(rows[first], rows[rank], strict=False)):
                for key in ours:
                    if not _is_close(ours[key], theirs.get(key)):
                        raise MismatchError(
                            f"The optimizer's settings differ: {key!r} of group {number} is "
                            f"{ours[key]} on rank {first} but {theirs.get(key)} on rank {rank}. "
                            "Change settings alike on every rank: give a scheduler the loss's mean "
                            "over the ranks, load optimizers and schedulers on all of them, and "
                            "after join() share any counter of your own that sets a rate."
                        )

    def _compare_weights(self, lanes: Lanes, active: list[int], step: int) -> None:
        weights = {name: t for name, t in self._find_weights().items() if _is_readable(t)}
        rows = lanes.pool(self.masters.are_copied(weights), WHAT)
        require_copied_alike([row if rank in active else {} for rank, row in enumerate(rows)])
        names = sorted(set(weights).intersection(*rows))  # Ranks may name other frozen ones.
        weights = {name: weights[name] for name in names}
        if any(found := self._find_apart(lanes, active, weights, step)):
            neighbours.search()
            found = self._find_apart(lanes, active, weights, step)
        if ranks := [rank for rank, row in enumerate(found) if row]:
            name = found[ranks[0]][0]
            fix = PARTED if any(weights[name] is agreed for agreed in self._tensors) else UNSENT
            raise MismatchError(
                f"In step {step} the weights on {name_ranks(ranks)} differ from rank "
                f"{active[0]}'s, such as {name!r}, so the ranks would train different models. "
                + fix
            )
        if list(map(id, weights.values())) != list(map(id, self._tensors)):
            self._follow(list(weights.values()))
        self.digests()
        self._marks, self.suspect = self._now, False

    def _find_apart(
        self, lanes: Lanes, active: list[int], weights: dict[str, torch.Tensor], step: int
    ) -> list[list[str]]:
        """For each rank, the weights that differ from the first active one's."""
        joined = lanes.rank not in active
        self._limits.find(lanes, weights, joined)
        mine = torch.zeros(len(weights), 1 + PHASES, dtype=torch.float64, device="cpu")
        for row, weight in zip(mine, weights.values(), strict=True):
            row.copy_(fingerprint(weight))
        first = mine.clone()
        lanes.broadcast_into(first, active[0], WHAT)
        limits = first.norm(dim=1) * first.new_tensor(
            [_tolerance(weight.dtype, step) for weight in weights.values()]
        )
        far = (((mine - first).norm(dim=1) > limits) & (not joined)).tolist()
        return lanes.pool([name for name, is_far in zip(weights, far, strict=True) if is_far], WHAT)


def _tolerance(dtype: torch.dtype, step: int) -> float:
    """Unlike devices round their updates unlike, which adds up as a random walk."""
    rounding = torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
    return min(TOLERANCE + rounding * (2 + math.sqrt(step)), 0.1)


def _is_readable(tensor: torch.Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_sparse)


def _run(tensor: torch.Tensor, count: int, visit: int) -> torch.Tensor:
    if count <= RUN and tensor.ndim == 1:
        run = tensor
    elif (visit + 1) % WHOLE_PERIOD == 0:
        run = fingerprint(tensor)
    elif tensor.is_contiguous():
        length = min(count, RUN)
        start = int((visit * 0.6180339887) % 1 * (count - length + 1))
        run = tensor.as_strided((length,), (1,), tensor.storage_offset() + start)
    else:
        run = tensor[visit % len(tensor)].reshape(-1)[:RUN]
    return run.float() if run.itemsize == 1 else run


def _joined(runs: Any) -> torch.Tensor:
    values = torch.cat(list(runs))
    return values.real + values.imag if values.is_complex() else values


_cosines = np.zeros(0)


def _weights_for(length: int) -> Array:
    """Uneven, so that differences which add up to zero still show."""
    global _cosines
    if len(_cosines) < length:
        _cosines = np.cos(np.arange(length, dtype=np.float64))
    return _cosines[:length]


def _plain(value: Any) -> Any:
    """Reading a tensor on a GPU would stop the host. Its effect on the weights is still seen."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_plain(member) for member in value]
    is_number = torch.is_tensor(value) and value.numel() == 1 and value.is_cpu
    return float(value) if is_number or isinstance(value, np.number) else None


def _is_close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return all(map(_is_close, ours, theirs))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=TOLERANCE) or repr(ours) == repr(theirs)
    return bool(ours == theirs) or None in (ours, theirs)
