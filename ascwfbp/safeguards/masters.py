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

CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "pow", "square", "abs"}
SCALINGS = {"mul", "imul", "rmul", "div", "idiv", "truediv", "itruediv"}
COPY_FIRST = (
    "One process would clip their mean. With master weights, copy first and clip the masters. To "
    "clip each rank's own gradient, pass sync='step'."
)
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
        self._held = Held(self._on_use)
        self._was_measured = False  # Whether the script has taken a source gradient's size.
        self._factors: set[float] = set()  # What it has scaled them by since, in this step.

    def written(self, master: torch.Tensor, by_hand: bool) -> None:
        """The script has set a gradient: `by_hand`, if backward had no part in it."""
        self._held.release()
        clips, self._clips = self._clips, outside.clips
        if by_hand and clips != outside.clips and not neighbours.has_ddp():
            raise RuntimeError(
                "The script clipped gradients outside the optimizer, which are each rank's own, "
                f"and then set the optimizer's by hand. {COPY_FIRST}"
            )
        if outside.last_read:
            outside.followers.pop(self._source_ids.get(master, 0), None)
            if by_hand:
                outside.followers[outside.last_read] = functools.partial(self._follow, master)
            self._source_ids[master], outside.last_read = outside.last_read, 0

    def stepped(self) -> None:
        self._held.release()
        self._clips, outside.last_read = outside.clips, 0
        self._was_measured, self._factors = False, set()

    def close(self) -> None:
        self._held.release()
        for number in self._source_ids.values():
            outside.followers.pop(number, None)

    def factors(self) -> list[float] | None:
        return sorted(self._factors)[:3] if self._was_measured else None

    def copies(self) -> dict[torch.Tensor, torch.Tensor]:
        """For each master, its source, if that holds its values now."""
        return {master: s for master, s in self._sources().items() if _is_copy(s, master)}

    def are_copied(self, weights: Mapping[str, torch.Tensor]) -> Copied:
        sources = self._sources()
        return {n: _is_copy(sources[p], p) if p in sources else None for n, p in weights.items()}

    @torch_private.outside_compiler
    def _follow(self, master: torch.Tensor, source: torch.Tensor) -> None:
        """Scripts also clip with code of their own."""
        if (grad := torch_private.grad_of(source)) is None:
            self._held.release()
        elif is_script() and grad is not torch_private.grad_of(master) and not watchers_of(source):
            self._held.add(grad, source)

    def _on_use(self, source: torch.Tensor, use: Use) -> None:
        name, operand = self._held.operation
        outside.clips += name in CLAMPS
        self._was_measured |= name in NORMS
        is_number = isinstance(operand, float) or (torch.is_tensor(operand) and not operand.ndim)
        if self._was_measured and name in SCALINGS and is_number:
            self._factors.add(float(operand))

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


def require_scaled_alike(factors: Sequence[list[float] | None]) -> None:
    """Dividing by a loss scale is the same on all ranks. Clipping by a norm is not.

    Unless all have measured, as when one only logs, unlike factors may be meant as weights.
    """
    for rank, theirs in enumerate(() if None in factors else factors):
        if theirs != factors[0]:
            raise MismatchError(
                "The script measured gradients outside the optimizer, which are each rank's own, "
                f"and scaled them by {factors[0] or 1} on rank 0 but {theirs or 1} on rank "
                f"{rank}. {COPY_FIRST}"
            )


def _is_copy(source: torch.Tensor, master: torch.Tensor) -> bool:
    return torch.equal(source, master.detach().to(source))
