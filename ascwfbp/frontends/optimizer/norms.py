"""Clips and unscales a mean gradient that no rank has whole, also from within torch's functions.

Both need one number of the whole gradient, and then multiply it by another. So the ranks exchange
the norms of their parts, and the rest of the sums may travel after `step()`. Whenever that cannot
be done, `.grad` gets the mean and torch's own code runs.
"""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascwfbp.compat import torch_private
from ascwfbp.compat.devices import Fetch, is_gpu
from ascwfbp.compat.grad_attribute import is_script, unwatched
from ascwfbp.compat.torch_private import grad_of
from ascwfbp.engine import Engine, Intent
from ascwfbp.reducer import Round
from ascwfbp.updates import norm_of_parts, scale_parts

Reduce = Callable[[Intent, bool], object]
CLIP, UNSCALE = range(2)

_standing_in: weakref.WeakSet[Norms] = weakref.WeakSet()


class Norms:
    def __init__(self, engine: Engine, reduce: Reduce) -> None:
        self._engine, self._reduce, self._pid = engine, reduce, os.getpid()
        self._factor = Fetch(torch.zeros((), device="cpu"))
        config = engine.config
        # Only a watched `.grad` can become the mean later. A shard's never was.
        self._in_parts = config.shard or (config.overlap and config.sync == "use")
        if config.sync == "use":
            _standing_in.add(self)
            _help_torch()

    def close(self) -> None:
        _standing_in.discard(self)

    def has_measured(self) -> bool:
        """Whether GradScaler can have got its verdict from the parts."""
        standing = self._engine.standing
        unseen = standing.has_unseen_sums() and not standing.has_news()
        return unseen and self._in_parts and self in _standing_in

    def is_final(self) -> bool:
        return self._engine.standing.is_final()

    @torch_private.outside_compiler
    def clip(
        self, intent: Intent, max_norm: float, norm_type: float, must_be_finite: bool = False
    ) -> torch.Tensor | None:
        """A collective. Returns the norm, or None if `.grad` has the mean, still unclipped."""
        standing = self._engine.standing
        standing.clipping = intent is Intent.LOOK
        try:
            found = self._measure(intent, norm_type, [CLIP, max_norm, must_be_finite])
        finally:
            standing.clipping = False
        if found is None:
            return None
        sent, norm = found
        forms = [entry.form for entry in sent.packer.entries]
        dtype = functools.reduce(torch.promote_types, {dtype for dtype, _, _ in forms})
        total = norm.to(dtype)
        if must_be_finite and not total.isfinite():
            sent.lanes.confirm()  # A failed transfer is the likelier cause.
            raise RuntimeError(f"The gradients' norm of order {norm_type} is non-finite: {norm}.")
        self._scale(sent, (max_norm / (total + 1e-6)).clamp(max=1))
        return total.to(forms[0][1])

    def clip_mean(
        self, clip: Callable[..., torch.Tensor], parameters: Any, max_norm: float, *options: Any
    ) -> torch.Tensor:
        """Run torch's own code. It keeps no gradient, so its many reads need no watching."""
        with unwatched():
            total = clip(parameters, max_norm, *options)
        if total.is_cpu and not total + 1e-6 <= max_norm:  # Only the CPU's buffers are lent.
            self._engine.standing.clipped()
        return total

    def unscale(self, factor: torch.Tensor) -> torch.Tensor | None:
        """A collective. Whether the mean is finite, or None if torch must find out."""
        if not self._in_parts:
            return None
        # The ranks compare a GPU's factor one call late, since reading it now would stop the host.
        earlier, self._factor = self._factor, Fetch(factor)
        compared = float(earlier.result() if is_gpu(factor.device) else factor)
        if (found := self._measure(Intent.LOOK, math.inf, [UNSCALE, compared, 0])) is None:
            return None
        self._scale(found[0], factor.reshape(()))
        return found[1].isfinite()

    def stands_in_for(self, parameters: list[torch.Tensor]) -> bool:
        """Whether these are all of its parameters and no others, and their gradients are local."""
        sender, standing = self._engine.sender, self._engine.standing
        if sender.lanes is None or standing.is_shared or os.getpid() != self._pid:
            return False
        local = standing.has_news() or standing.has_unseen_sums() or standing.drops > 0
        if standing.is_final() or not local:
            return False
        theirs, ours = _trained(parameters), _trained(sender.find_parameters().values())
        if theirs != ours and sender.recorder and not set(ours).isdisjoint(theirs):
            sender.recorder.values_read("clipping other parameters than the optimizer's")
        return theirs == ours

    def _measure(
        self, intent: Intent, norm_type: float, purpose: Sequence[float]
    ) -> tuple[Round, torch.Tensor] | None:
        standing = self._engine.standing
        if (recorder := self._engine.sender.recorder) is not None:
            recorder.norm_read()
            if (sync := self._engine.config.sync) != "use":
                recorder.values_read(f"clipping with sync={sync!r}")
        self._reduce(intent, not self._in_parts)
        if (sent := standing.round) is None or not standing.has_unseen_sums():
            return None
        # Only a turn of all ranks, each of them here, leaves the sums unseen.
        with unwatched():
            norm = norm_of_parts(sent, norm_type, purpose) if sent.packer.is_verbatim else None
        if norm is None:
            self._reduce(intent, True)
        return None if norm is None else (sent, norm)

    def _scale(self, sent: Round, factor: torch.Tensor) -> None:
        with unwatched():
            scale_parts(sent, factor)
            self._engine.standing.guard()


def _trained(parameters: Any) -> list[int]:
    with torch_private.without_subclasses():
        return sorted(id(p) for p in parameters if p.requires_grad or grad_of(p) is not None)


@torch_private.outside_compiler
def _owner(parameters: list[torch.Tensor]) -> Norms | None:
    candidates = list(_standing_in) if is_script() else []
    return next((norms for norms in candidates if norms.stands_in_for(parameters)), None)


@functools.cache
def _help_torch() -> None:
    torch_private.intercept(torch.nn.utils.clip_grad.clip_grad_norm_, _clip_grad_norm)
    torch_private.intercept_unscaling(_unscale)


def _clip_grad_norm(
    original: Callable[..., torch.Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if _standing_in and float(norm_type) > 0 and (norms := _owner(listed)):
        total = norms.clip(Intent.LOOK, float(max_norm), float(norm_type), error_if_nonfinite)
        if total is not None:
            return total
        if norms.is_final():
            options = norm_type, error_if_nonfinite, foreach
            return norms.clip_mean(original, listed, max_norm, *options)
    return original(listed or parameters, max_norm, norm_type, error_if_nonfinite, foreach)


@torch_private.outside_compiler
def _unscale(optimizer: torch.optim.Optimizer, factor: torch.Tensor) -> torch.Tensor | None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter.dtype == torch.float16 for parameter in parameters):  # torch may refuse them.
        return None
    return norms.unscale(factor) if (norms := _owner(parameters)) else None
