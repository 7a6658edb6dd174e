"""Lets torch's and Hugging Face's Adafactor step on split parameters.

They reduce a gradient along its rows and columns, and go on in place, which a DTensor that is
still a sum of the ranks' terms cannot do. The results are small, so each rank takes them whole.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

REDUCTIONS = {
    torch.linalg.vector_norm,
    torch.norm,
    torch.mean,
    torch.Tensor.norm,
    torch.Tensor.mean,
}
_stepping = contextlib.ExitStack()


def is_one(optimizer: torch.optim.Optimizer) -> bool:
    return any(kind.__name__ == "Adafactor" for kind in type(optimizer).__mro__)


def begin_step() -> None:
    from torch.distributed.tensor.experimental import implicit_replication  # It loads slowly.

    _stepping.enter_context(implicit_replication())
    _stepping.enter_context(_WholeReductions())


def end_step() -> None:
    _stepping.close()


class _WholeReductions(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.mul_ and not isinstance(args[0], DTensor):
            args = [x.full_tensor() if isinstance(x, DTensor) else x for x in args]
        result = func(*args, **kwargs or {})
        is_reduced = func in REDUCTIONS and isinstance(result, DTensor)
        return result.full_tensor() if is_reduced else result
