"""Follows a script that steps master weights, and copies them to a model outside the optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ascwfbp.base.errors import MismatchError
from ascwfbp.compat import torch_private
from ascwfbp.compat.grad_attribute import is_script, outside, watchers_of
from ascwfbp.safeguards import neighbours
from ascwfbp.safeguards.held import Held, Use

# These give the same whether the ranks average before them or after. Any other is refused.
_LINEAR = (
    "to type type_as float double half bfloat16 cpu cuda clone contiguous copy set get setitem "
    "getitem reshape reshape_as flatten ravel cat stack split flatten_dense_tensors zero neg "
    "add iadd radd sub isub mul imul rmul div idiv truediv itruediv all_reduce data_ptr"
)
LINEAR = frozenset(_LINEAR.split())
Copied = dict[str, bool | None]  # Whether each weight's source holds its values, if it has one.


class Masters:
    """A master's source is the parameter whose gradient the script gave it.

    Sources may rightly differ between the ranks, as after an inner loop. But then none of them
    holds its master's values.
    """

    def __init__(self) -> None:
        # By id, since torch refuses to swap a tensor that has a weak reference.
        self._source_ids: dict[torch.Tensor, int] = {}
        self._clips, outside.last_read = outside.clips, 0
        self._held = Held(self._on_use, spreads=LINEAR)
        self._masters: dict[torch.Tensor, int] = {}  # With the id of the gradient that each got.
        self._followed: set[int] = set()  # Whatever the script read before it set one.
        self._read: set[int] = set()  # The same, in this step.
        self._spent: set[int] = set()  # The sources whose gradients are those of a finished step.
        self._used: torch.Tensor | None = None  # A source whose gradient's values were used.

    def written(self, master: torch.Tensor, by_hand: bool) -> None:
        """The script has set a gradient: `by_hand`, if backward had no part in it."""
        self._held.release()
        clips, self._clips = self._clips, outside.clips
        used, self._used = self._used, None
        if by_hand:
            self._masters[master] = id(torch_private.grad_of(master))
            self._read |= outside.reads
        outside.reads.clear()
        is_local = clips != outside.clips or (used is not None and self._has_master(used))
        if by_hand and is_local and not neighbours.has_ddp():
            raise RuntimeError(
                "The script clipped, checked or measured gradients outside the optimizer, which "
                "are each rank's own, and then set the optimizer's by hand. One process would use "
                "their mean. With master weights, copy first and clip the masters, and check and "
                "log those too. To use each rank's own gradient, pass sync='step'."
            )
        if number := outside.last_read:
            self._source_ids[master], outside.last_read = number, 0

    def stepped(self) -> None:
        self._held.release()
        self._clips, outside.last_read = outside.clips, 0
        outside.reads.clear()
        if self._read:
            self._follow_only(self._read)
        self._read, self._spent, self._used = set(), set(self._followed), None

    def close(self) -> None:
        self.stepped()
        self._follow_only(set())

    def copies(self) -> dict[torch.Tensor, torch.Tensor]:
        """For each master, its source, if that holds its values now."""
        return {master: s for master, s in self._sources().items() if _is_copy(s, master)}

    def are_copied(self, weights: Mapping[str, torch.Tensor]) -> Copied:
        sources = self._sources()
        return {n: _is_copy(sources[p], p) if p in sources else None for n, p in weights.items()}

    def _follow_only(self, ids: set[int]) -> None:
        for number in self._followed - ids:
            outside.followers.pop(number, None)
        outside.followers |= dict.fromkeys(ids, self._follow)
        self._followed = ids

    @torch_private.outside_compiler
    def _follow(self, source: torch.Tensor, drops: bool) -> None:
        grad = torch_private.grad_of(source)
        if drops or grad is None:
            self._spent.discard(id(source))
            self._held.release()
        elif is_script() and id(grad) not in self._masters.values() and not watchers_of(source):
            self._held.add(grad, source)

    def _on_use(self, source: torch.Tensor, use: Use) -> None:
        if use is Use.ZERO:
            self._spent.discard(id(source))
        elif self._held.operation not in LINEAR and id(source) not in self._spent:
            self._used = source

    def _has_master(self, source: torch.Tensor) -> bool:
        return any(_holds(master.detach(), source.detach()) for master in self._masters)

    def _sources(self) -> dict[torch.Tensor, torch.Tensor]:
        found = neighbours.instances(torch.nn.Parameter) if self._source_ids else ()
        # An optimizer's own parameter is no source, though it may have a freed one's id.
        plain = (p for p in found if type(p) is torch.nn.Parameter and not watchers_of(p))
        alive = {id(p): p for p in plain if not p.is_meta}
        pairs = ((master, alive.get(number)) for master, number in self._source_ids.items())
        return {master: s for master, s in pairs if s is not None and s.shape == master.shape}


def require_copied_alike(ranks: Sequence[Copied]) -> None:
    copied = {name: rank for rank, row in enumerate(ranks) for name in row if row[name]}
    for rank, row in enumerate(ranks):
        if name := next((name for name in copied if row.get(name) is False), None):
            raise MismatchError(
                f"The model holds a copy of master weight {name!r} on rank {copied[name]}, but "
                f"other values on rank {rank}. Call ascwfbp.broadcast_parameters(model) before "
                "making the masters. After loading or join(), copy them to the model on all."
            )


def _is_copy(source: torch.Tensor, master: torch.Tensor) -> bool:
    return torch.equal(source, master.detach().to(source))


def _holds(master: torch.Tensor, source: torch.Tensor) -> bool:
    """A flat master of several parameters may have the source's values anywhere."""
    count, room = source.numel(), master.numel() - source.numel()
    if room <= 0 or master.ndim != 1:
        return room == 0 and _is_copy(source, master.reshape_as(source))
    flat, values = master.to(source), source.flatten()
    fits = torch.ones(room + 1, dtype=torch.bool, device=flat.device)
    for place in {count * eighth // 8 for eighth in range(8)} if count else ():
        fits &= flat[place:][: room + 1] == values[place]
    return any(torch.equal(flat[at:][:count], values) for at in fits.nonzero()[:8, 0].tolist())
