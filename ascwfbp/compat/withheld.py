"""Takes a parameter's memory away for a time, so that no code can read it, not even C++."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ascwfbp.compat import torch_private

_contents: dict[int, torch.Tensor] = {}  # The caller keeps each parameter alive.
_nans: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}


def withhold(parameters: Iterable[torch.Tensor], message: str) -> None:
    """Until `give_back`, using the values of any of them raises the message.

    In a build of torch that cannot do that, the values are NaN, and so pass for no real ones.
    """
    with torch_private.plain_execution():
        for parameter in parameters:
            if id(parameter) not in _contents:
                _contents[id(parameter)] = parameter.detach()
                parameter.data = (
                    torch_private.unreadable(parameter, message)
                    if torch_private.CAN_REFUSE_READS
                    else _nans_like(parameter)
                )


def give_back(parameter: torch.Tensor) -> None:
    if (contents := _contents.pop(id(parameter), None)) is not None:
        with torch_private.without_subclasses():
            parameter.data = contents


def contents_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each itself, or the memory that is withheld from it."""
    return [_contents.get(id(tensor), tensor) for tensor in tensors] if _contents else tensors


def _nans_like(tensor: torch.Tensor) -> torch.Tensor:
    """All share one block. It has their full length, since C++ code may ignore the strides."""
    key, shape, strides = (tensor.dtype, tensor.device), tensor.shape, tensor.stride()
    length = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    if key not in _nans or len(_nans[key]) < length:
        _nans[key] = tensor.new_full((length,), torch.nan)
    return _nans[key].as_strided(shape, strides)
