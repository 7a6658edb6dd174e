"""Catches a script that changes its gradients while they are still local."""

from __future__ import annotations

from collections.abc import Container

import torch

from ascwfbp.compat import torch_private
from ascwfbp.engine.fingerprints import fingerprint, is_zero
from ascwfbp.reducer.snapshot import changed, grads_of, versions_of

NEEDS_REDUCED = (
    "It was still this rank's gradient alone, so clipping or unscaling it gives other weights than "
    "one process would. Leave sync='step' out, or call optimizer.synchronize() first."
)


class Guard:
    """The gradients as backward left them.

    Version counters miss writes through `.data` and GradScaler's unscaling, so each gradient that
    the script gets hold of is audited: its fingerprint is compared too.
    """

    def __init__(self, parameters: dict[str, torch.Tensor], arrived: int) -> None:
        self.arrived = arrived  # A later arrival outdates it.
        self._parameters = parameters
        self._grads = grads_of(parameters.values())
        self._versions = versions_of(self._grads)
        self._audited: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}

    def audit(self, parameter: torch.Tensor) -> None:
        if (
            grad := torch_private.grad_of(parameter)
        ) is not None and parameter not in self._audited:
            self._audited[parameter] = grad, fingerprint(grad)

    def altered(self, shared: Container[torch.Tensor]) -> str | None:
        """The name of a gradient that has changed since, other than by being dropped or made.

        Another optimizer may have put the mean in those that are `shared`.
        """
        for audited, before in self._audited.values():
            if not torch.equal(fingerprint(audited), before):
                torch_private.count_change(audited)
        now = grads_of(self._parameters.values())
        for index in changed(self._grads, self._versions, now):
            name, grad = list(self._parameters)[index], now[index]
            if grad is None or self._grads[index] is None or self._parameters[name] in shared:
                continue
            if not is_zero(fingerprint(grad)):
                return name
        return None
