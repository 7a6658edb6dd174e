"""Finds where to end the graph, so that a model compiled as a whole runs block by block.

One graph needs all its weights before it starts, and gives all its gradients as it ends. So nothing
could travel beside it.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from torch import nn

LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def blocks_of(model: nn.Module, compiled: nn.Module) -> list[nn.Module]:
    """None unless `compiled` is most of the model or holds it, and has a list of layers."""
    whole = model if model in compiled.modules() else compiled
    is_most = whole in model.modules() and 2 * _count(whole) > _count(model)
    return list(_parts(whole)) if is_most and _has_blocks(whole) else []


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its lists of layers, and the modules with parameters beside those lists."""
    for child in filter(_count, module.children()):
        if isinstance(child, LISTS) or (_has_blocks(child) and not isinstance(module, LISTS)):
            yield from _parts(child)
        else:
            yield child


def _has_blocks(model: nn.Module) -> bool:
    lists = (module for module in model.modules() if isinstance(module, LISTS))
    return any(sum(map(_compiles_alone, members.children())) > 1 for members in lists)


def _compiles_alone(module: nn.Module) -> bool:
    """Called from outside a graph, the forwards of torch's own classes run uncompiled."""
    return not inspect.getattr_static(type(module), "forward").__module__.startswith("torch.")


def _count(module: nn.Module) -> int:
    return len(list(module.parameters()))
