"""Runs the model's own forward on each rank's samples, whatever their lengths.

Each kind of call is captured, but only to see that its samples do not depend on each other.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ascwfbp.parallel import joining, outputs, randomness
from ascwfbp.parallel.collector import Collector
from ascwfbp.parallel.facts import FIX, Facts, copies, unregistered
from ascwfbp.parallel.mesh import Mesh
from ascwfbp.profiler.graph import Captured, CaptureError, Inputs, capture, samples
from ascwfbp.profiler.graph.torch_private import flatten, unflatten

KEPT = 64
Call = Callable[[Inputs], tuple[Any, str]]
"""Runs the model. Returns its result, and any text that must then be the same on all ranks.

It settles the lockstep before it sends anything.
"""


@dataclass(frozen=True, eq=False)
class Kind:
    """`mixer` names what keeps the ranks from running their samples apart, if anything does."""

    captured: Captured
    mixer: str

    @functools.cached_property
    def has_loss(self) -> bool:
        return any(map(samples.is_mean_loss, self.captured.code.calls))

    @functools.cached_property
    def digest(self) -> str:
        return str(zlib.crc32(repr(samples.numbers(self.captured.code)).encode()))

    @functools.cached_property
    def read(self) -> set[str]:
        return {ref.name for call in self.captured.code.calls for ref in call.read}

    @functools.cached_property
    def batch_dimensions(self) -> list[int | None]:
        """Of the tensors that the model returns."""
        return [self.captured.batch_dimensions.get(ref.name) for ref in self.captured.code.outputs]

    def is_outdated(self) -> bool:
        """What a forward changes by itself changes in every call, and so is not watched."""
        return not self.captured.effects.accumulate and bool(self.captured.effects.outdated_by())


class OwnForward:
    def __init__(self, model: torch.nn.Module, facts: Facts, mesh: Mesh, split_batch: bool) -> None:
        self._model, self._facts, self._mesh, self._split = model, facts, mesh, split_batch
        self._kinds: dict[str, Kind] = {}

    def can_divide(self, inputs: Inputs) -> bool:
        return self._split or inputs.batch % self._mesh.size == 0

    def kind(self, inputs: Inputs, facts: dict[str, str], captured: Captured | None = None) -> Kind:
        """`facts` are those without shapes, and `captured` is of these inputs."""
        kind = self._kinds.pop(key := repr(facts), None)
        if kind is None or kind.is_outdated():
            self._facts.require_same_model()
            parts = self._mesh.size if self._split else 1
            captured = captured or capture(self._model, inputs, parts)
            kind = Kind(captured, self._mixer(captured, inputs, parts))
        self._kinds = dict([*self._kinds.items(), (key, kind)][-KEPT:])
        return kind

    def run(
        self,
        inputs: Inputs,
        facts: dict[str, str],
        kind: Kind | None,
        call: Call,
        gradients: Collector,
    ) -> Any:
        """With no `kind`, every rank runs the whole batch. `gradients` must sum over all ranks."""
        mesh, rank = self._mesh, self._mesh.lanes.rank
        facts = {"the call": "forward", **facts, "running samples apart": str(kind is not None)}
        facts["recording gradients"] = str(torch.is_grad_enabled())
        if kind and not self._split:  # Otherwise the numbers may follow each rank's lengths.
            facts["the digest of the captured operators"] = kind.digest
        seed = randomness.next_draw()
        given = copies(inputs, self._split) | (unregistered(kind.captured) if kind else {})
        mesh.lockstep.begin(facts, given, FIX, seed if rank == 0 else 0)
        seed = seed + rank if kind else mesh.lockstep.settle()
        losses = joining.WholeLosses(mesh)
        watching = losses if kind and kind.has_loss else contextlib.nullcontext()
        try:
            mine = self._own_part(inputs, kind is not None)
            with randomness.seeded(mesh.device, seed), watching:
                result, text = call(mine)
        finally:
            mesh.lockstep.settle()  # A call that differs explains any other error.
        leaves, structure = flatten(result)
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        tensors = [leaves[at] for at in places]
        dimensions = kind.batch_dimensions if kind else [None] * len(tensors)
        pairs = list(zip(tensors, dimensions, strict=True))
        alike = [d is None and not (self._split and x.dim()) for x, d in pairs]
        means = {at: y for at, x in enumerate(tensors) if (y := losses.as_output(x)) is not None}
        unsure = {at: x for at, x in enumerate(tensors) if alike[at] and at not in means}
        self._require_alike(text, unsure)
        joined = [
            means[at] if at in means else self._joined(*pair, alike[at])
            for at, pair in enumerate(pairs)
        ]
        shared = alike if self._split else [True] * len(alike)
        watched = outputs.watch(joined, shared, mesh.size, gradients, mesh.lockstep)
        for at, tensor in zip(places, watched, strict=True):
            leaves[at] = tensor
        return unflatten(leaves, structure)

    def _mixer(self, captured: Captured, inputs: Inputs, parts: int) -> str:
        if mixer := captured.graph.mixed_by(self._split):
            return mixer
        if captured.changed_inputs:
            return "the change that the model makes to an input"
        try:
            return samples.scaled_by_the_batch(
                captured.code, capture(self._model, inputs, 2 * parts).code
            )
        except CaptureError:
            return "the model, which takes only one size of batch,"

    def _own_part(self, inputs: Inputs, is_divided: bool) -> Inputs:
        mesh, mine = self._mesh, []
        for x, has_batch in zip(inputs.tensors, inputs.batched(), strict=True):
            if not (has_batch and self._split):
                x = joining.shared(x, mesh)
                x = x.chunk(mesh.size)[mesh.lanes.rank] if has_batch and is_divided else x
            mine.append(x)
        return inputs.holding(mine)

    def _joined(self, x: Tensor, dimension: int | None, is_alike: bool) -> Tensor:
        if is_alike:
            return joining.one_of_copies(x, self._mesh)
        return x if self._split or dimension is None else joining.whole(x, dimension, self._mesh)

    def _require_alike(self, text: str, alike: dict[int, Tensor]) -> None:
        if text or alike:
            facts = {"the call": "the end of forward", "the order of the blocks": text}
            self._mesh.lockstep.check(facts, {f"output {at}": x for at, x in alike.items()}, FIX)
