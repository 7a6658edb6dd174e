"""Follows a script that steps master weights, and copies them to a model outside the optimizer."""

from __future__ import annotations

import functools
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
        self._masters: set[torch.Tensor] = set()
        self._spent: set[int] = set()  # The sources whose gradients are those of a finished step.
        self._used: torch.Tensor | None = None  # A source whose gradient's values were used.

    def written(self, master: torch.Tensor, by_hand: bool) -> None:
        """The script has set a gradient: `by_hand`, if backward had no part in it."""
        self._held.release()
        clips, self._clips = self._clips, outside.clips
        used, self._used = self._used, None
        if by_hand:
            self._masters.add(master)
        is_local = clips != outside.clips or (used is not None and self._has_master(used))
        if by_hand and is_local and not neighbours.has_ddp():
            raise RuntimeError(
                "The script clipped, checked or measured gradients outside the optimizer, which "
                "are each rank's own, and then set the optimizer's by hand. One process would use "
                "their mean. With master weights, copy first and clip the masters, and check and "
                "log those too. To use each rank's own gradient, pass sync='step'."
            )
        if number := outside.last_read:
            outside.followers.pop(self._source_ids.get(master, 0), None)
            if by_hand:
                outside.followers[number] = functools.partial(self._follow, master)
            self._source_ids[master], outside.last_read = number, 0

    def stepped(self) -> None:
        self._held.release()
        self._clips, outside.last_read = outside.clips, 0
        self._spent, self._used = set(self._source_ids.values()), None

    def close(self) -> None:
        self.stepped()
        for number in self._source_ids.values():
            outside.followers.pop(number, None)

    def copies(self) -> dict[torch.Tensor, torch.Tensor]:
        """For each master, its source, if that holds its values now."""
        return {master: s for master, s in self._sources().items() if _is_copy(s, master)}

    def are_copied(self, weights: Mapping[str, torch.Tensor]) -> Copied:
        sources = self._sources()
        return {n: _is_copy(sources[p], p) if p in sources else None for n, p in weights.items()}

    @torch_private.outside_compiler
    def _follow(self, master: torch.Tensor, source: torch.Tensor, drops: bool) -> None:
        grad = torch_private.grad_of(source)
        if drops or grad is None:
            self._spent.discard(id(source))
            self._held.release()
        elif is_script() and grad is not torch_private.grad_of(master) and not watchers_of(source):
            self._held.add(grad, source)

    def _on_use(self, source: torch.Tensor, use: Use) -> None:
        if use is Use.ZERO:
            self._spent.discard(id(source))
        elif self._held.operation not in LINEAR and id(source) not in self._spent:
            self._used = source

    def _has_master(self, source: torch.Tensor) -> bool:
        """A flat master of several parameters ends with its source, which was read last."""
        count = source.numel()
        ends = (m.detach()[-count:] if m.ndim == 1 else m for m in self._masters)
        return any(
            end.numel() == count and _is_copy(source, end.reshape_as(source)) for end in ends
        )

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
