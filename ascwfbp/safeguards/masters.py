"""Follows a script that steps master weights, and copies them to a model outside the optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ascwfbp.base.errors import MismatchError
from ascwfbp.compat.grad_attribute import outside, watchers_of
from ascwfbp.safeguards import neighbours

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

    def written(self, master: torch.Tensor, by_hand: bool) -> None:
        """The script has set a gradient: `by_hand`, if backward had no part in it."""
        clips, self._clips = self._clips, outside.clips
        if by_hand and clips != outside.clips and not neighbours.has_ddp():
            raise RuntimeError(
                "The script clipped gradients outside the optimizer, which are each rank's own, "
                "and then set the optimizer's by hand. One process would clip their mean. With "
                "master weights, copy first and clip the masters. To clip each rank's own "
                "gradient, pass sync='step'."
            )
        if outside.last_read:
            self._source_ids[master], outside.last_read = outside.last_read, 0

    def stepped(self) -> None:
        self._clips, outside.last_read = outside.clips, 0

    def copies(self) -> dict[torch.Tensor, torch.Tensor]:
        """For each master, its source, if that holds its values now."""
        return {master: s for master, s in self._sources().items() if _is_copy(s, master)}

    def are_copied(self, weights: Mapping[str, torch.Tensor]) -> Copied:
        sources = self._sources()
        return {n: _is_copy(sources[p], p) if p in sources else None for n, p in weights.items()}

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
