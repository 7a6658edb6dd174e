"""Takes a parameter's memory away for a time, so that no code can read it, not even C++."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ascwfbp.compat import torch_private

_contents: dict[int, torch.Tensor] = {}  # The caller keeps each parameter alive.


def withhold(parameters: Iterable[torch.Tensor], message: str) -> None:
    """Until `give_back`, using the values of any of them raises the message."""
    with torch_private.plain_execution():
        for parameter in parameters:
            if id(parameter) not in _contents:
                _contents[id(parameter)] = parameter.detach()
                parameter.data = torch_private.unreadable(parameter, message)


def give_back(parameter: torch.Tensor) -> None:
    if (contents := _contents.pop(id(parameter), None)) is not None:
        with torch_private.without_subclasses():
            parameter.data = contents


def contents_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each itself, or the memory that is withheld from it."""
    return [_contents.get(id(tensor), tensor) for tensor in tensors] if _contents else tensors
