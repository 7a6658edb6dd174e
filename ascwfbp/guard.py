"""Catches a script that clips or unscales its gradients while they are still local."""

from __future__ import annotations

import torch

from ascwfbp.reducer.snapshot import changed, grads_of, versions_of

NEEDS_REDUCED = (
    "Until synchronize() or step(), .grad holds this rank's gradient alone, so clipping or "
    "unscaling it gives other weights than one process would. Either pass sync='backward' to "
    "ascwfbp.Optimizer, or call optimizer.synchronize() first and step inside "
    "`with optimizer.skip_synchronize():`. To clip by norm, optimizer.clip_grad_norm_() does both."
)


class Guard:
    """The gradients as backward left them.

    Version counters miss writes through `.data` and GradScaler's unscaling. An audit compares the
    norms too, which costs a pass over all gradients.
    """

    def __init__(self, parameters: dict[str, torch.Tensor], audit: bool) -> None:
        self._parameters = parameters
        self._grads = grads_of(parameters.values())
        self._versions = versions_of(self._grads)
        self._norms = {
            index: _norm(grad)
            for index, grad in enumerate(self._grads if audit else ())
            if grad is not None
        }

    def altered(self) -> str | None:
        """The name of a gradient that has changed since, other than by being dropped or made."""
        now = grads_of(self._parameters.values())
        suspects = changed(self._grads, self._versions, now)
        for index, norm in self._norms.items():
            grad = now[index]
            if grad is self._grads[index] and grad is not None:
                same = torch.allclose(_norm(grad), norm, rtol=1e-6, atol=0, equal_nan=True)
                suspects += [] if same else [index]
        for index in suspects:
            grad = now[index]
            if grad is not None and self._grads[index] is not None and _norm(grad) != 0:
                return list(self._parameters)[index]
        return None


def _norm(grad: torch.Tensor) -> torch.Tensor:
    values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm
