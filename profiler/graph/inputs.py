"""The arguments of one call of a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ascwfbp.profiler.graph import torch_private

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Inputs:
    """The batch is the first dimension of the first tensor, and of each other one that matches.

    With a `loss_fn`, the call goes on to the loss.
    """

    leaves: list[Any]
    structure: Any
    loss_fn: Callable[..., Any] | None = None

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inputs:
        inputs = cls(*torch_private.flatten((tuple(args), dict(kwargs))))
        for leaf in inputs.leaves:
            if not isinstance(leaf, (torch.Tensor, *PLAIN)):
                raise TypeError(
                    f"An input is a {type(leaf).__name__}. Give tensors, numbers and strings, "
                    "alone or in tuples, lists and dicts."
                )
        return inputs

    @classmethod
    def read(cls, given: Any) -> Inputs:
        """From one input, a tuple or list of positional ones, or a dict of keyword ones."""
        if isinstance(given, Mapping):
            return cls.of((), given)
        return cls.of(given if isinstance(given, tuple | list) else (given,), {})

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def batch(self) -> int:
        return next((len(tensor) for tensor in self.tensors if tensor.dim()), 1)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = torch_private.unflatten(self.leaves, self.structure)
        return args, kwargs

    def batched(self) -> list[bool]:
        """For each tensor, whether it has the batch."""
        batch = self.batch
        return [tensor.shape[:1] == (batch,) for tensor in self.tensors]

    def shapes(self, parts: int = 1) -> list[tuple[int, ...]]:
        """Of the tensors, with a batch that is `parts` times as large."""
        pairs = zip(self.tensors, self.batched(), strict=True)
        return [(len(x) * parts, *x.shape[1:]) if rows else tuple(x.shape) for x, rows in pairs]

    def holding(self, tensors: Sequence[torch.Tensor]) -> Inputs:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return replace(self, leaves=leaves)

    def with_loss(self, loss_fn: Callable[..., Any], targets: Sequence[Any]) -> Inputs:
        """The targets' leaves follow all the others."""
        args, kwargs = self.arguments
        both = Inputs.of((args, kwargs, tuple(targets)), {})
        return replace(both, loss_fn=loss_fn)

    def call(self, model: torch.nn.Module, defaults: Mapping[str, Any]) -> Any:
        args, kwargs = self.arguments
        if self.loss_fn is None:
            return model(*args, **{**defaults, **kwargs})
        args, kwargs, targets = args
        return self.loss_fn(model(*args, **{**defaults, **kwargs}), *targets)


def default_keywords(model: torch.nn.Module) -> dict[str, Any]:
    """Hugging Face's decoders return a cache for generation unless they are told not to."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    return {"use_cache": False} if takes_cache and hasattr(model, "config") else {}
