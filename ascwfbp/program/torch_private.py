"""This package's uses of private and experimental torch names. Each loads slowly, so on use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import fx


def trace(
    function: Callable[..., Any],
    examples: Sequence[torch.Tensor],
    mode: Literal["real", "symbolic"],
) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode=mode)(*examples)


def inductor(module: fx.GraphModule, examples: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """A kernel for these shapes, with none of `torch.compile`'s checks on each call.

    Its lengths stay symbols, so tiles of other lengths find the built library in Inductor's cache.
    """
    from torch import _inductor

    with torch.no_grad():
        traced = trace(module, examples, "symbolic")
        inputs = [node.meta["val"] for node in traced.graph.nodes if node.op == "placeholder"]
        compiled: Callable[..., Any] = _inductor.compile(traced, inputs)
    return compiled
