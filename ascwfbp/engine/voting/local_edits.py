"""Catches a script that changes its gradients while they are still local."""

from __future__ import annotations

from collections.abc import Container

import torch

from ascwfbp.compat import torch_private
from ascwfbp.engine.fingerprints import fingerprint, is_zero
from ascwfbp.reducer.snapshot import Snapshot, grads_of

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
        self.parameters = parameters
        self._then = Snapshot.of(grads_of(parameters.values()))
        self._audited: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}

    def audit(self, parameter: torch.Tensor) -> None:
        if (
            grad := torch_private.grad_of(parameter)
        ) is not None and parameter not in self._audited:
            self._audited[parameter] = grad, fingerprint(grad)

    def review(self, shared: Container[torch.Tensor]) -> tuple[Snapshot, str | None]:
        """The gradients now, and the name of one that changed, other than by being dropped or made.

        Another optimizer may have put the mean in those that are `shared`.
        """
        for audited, before in self._audited.values():
            if not torch.equal(fingerprint(audited), before):
                torch_private.count_change(audited)
        now = Snapshot.of(grads_of(self.parameters.values()))
        for index in self._then.changed(now):
            name, grad = list(self.parameters)[index], now.grads[index]
            if grad is None or self._then.grads[index] is None or self.parameters[name] in shared:
                continue
            if not is_zero(fingerprint(grad)):
                return now, name
        return now, None
