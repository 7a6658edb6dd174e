"""The mean, lent to one rank's `.grad` while other ranks have not asked for it."""

from __future__ import annotations

import io
from collections.abc import Callable

import torch

from ascwfbp.compat.torch_private import grad_of, set_grad
from ascwfbp.engine.arrivals import add_hook
from ascwfbp.engine.fingerprints import fingerprint, is_zero
from ascwfbp.engine.voting.ballots import Change
from ascwfbp.lanes import Lanes
from ascwfbp.reducer.snapshot import grads_of


class Peek:
    """Keeps this rank's own gradients, which must come back before more is added to them."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        deliver: Callable[[], None],
        before_backward: Callable[[], object],
    ) -> None:
        self._parameters = parameters
        self._own = grads_of(parameters)
        self._copies = [None if grad is None else grad.detach().clone() for grad in self._own]
        deliver()
        self._shown = [None if g is None else fingerprint(g) for g in grads_of(parameters)]

        def hook(_: torch.Tensor) -> None:
            before_backward()

        self._hooks = [add_hook(p.register_hook, p, hook) for p in parameters]

    def change(self) -> Change:
        return max(map(_change, self._parameters, self._shown), default=Change.NONE)

    @torch.no_grad()
    def restore(self, keep_edits: bool = False) -> None:
        """What the script has dropped stays dropped."""
        rows = zip(self._parameters, self._shown, self._own, self._copies, strict=True)
        for parameter, shown, own, copy in rows:
            change = _change(parameter, shown)
            if change is Change.NONE or (change is Change.EDITED and not keep_edits):
                set_grad(parameter, own if own is None or copy is None else own.copy_(copy))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _change(parameter: torch.Tensor, shown: torch.Tensor | None) -> Change:
    if (grad := grad_of(parameter)) is None:
        return Change.NONE if shown is None else Change.DROPPED
    now = fingerprint(grad)
    if shown is not None and torch.equal(now, shown):
        return Change.NONE
    return Change.DROPPED if is_zero(now) else Change.EDITED


@torch.no_grad()
def adopt(lanes: Lanes, parameters: list[torch.Tensor], source: int, what: str) -> None:
    """A collective. Every rank takes the gradients as one rank's script has left them."""
    saved = io.BytesIO()
    if lanes.rank == source:
        torch.save([g if g is None else g.detach().cpu() for g in grads_of(parameters)], saved)
    message = lanes.broadcast(saved.getvalue(), source, what)
    if lanes.rank != source:
        theirs = torch.load(io.BytesIO(message), weights_only=True)
        for parameter, mine, grad in zip(parameters, grads_of(parameters), theirs, strict=True):
            if grad is None or mine is None or grad.is_sparse or mine.is_sparse:
                set_grad(parameter, grad if grad is None else grad.to(parameter.device))
            else:
                mine.copy_(grad)
