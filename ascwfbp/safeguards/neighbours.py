"""Finds the objects around an optimizer that bear on its results, but that it was not given."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from ascwfbp.compat import torch_private


class Listener(Protocol):
    def ddp_ran(self, ddp: DistributedDataParallel) -> None: ...

    def was_compiled(self, module: nn.Module) -> None: ...


TABLES = nn.Embedding, nn.EmbeddingBag

averages: weakref.WeakSet[AveragedModel] = weakref.WeakSet()
_tables: weakref.WeakSet[Any] = weakref.WeakSet()
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
_ddps: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_compiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_batch_norms: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def instances(*kinds: type) -> list[Any]:
    """It goes through every object of the process, in about a tenth of a second."""
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]


def listen(listener: Listener) -> None:
    """Tell it of each training forward of any DDP, and of each module that is compiled."""
    begin()
    _listeners.add(listener)
    for module in list(_compiled):
        listener.was_compiled(module)


def has_ddp() -> bool:
    return bool(_ddps)


def refuse_local_batch_norm(parameters: Iterable[torch.Tensor]) -> None:
    if _batch_norms and not dist.is_initialized():
        theirs = {id(norm.weight) for norm in _batch_norms if norm.training}
        if not theirs.isdisjoint(map(id, parameters)):
            raise RuntimeError(
                "The model has a torch.nn.SyncBatchNorm, which without a process group keeps each "
                "rank's statistics apart. Call torch.distributed.init_process_group() first, or "
                "under horovodrun use hvd.SyncBatchNorm."
            )


def row_limits(weights: Mapping[str, torch.Tensor]) -> dict[str, tuple[float, float]]:
    """`max_norm` and `norm_type` of each table whose rows a forward rescales."""
    limited = [t for t in _tables if getattr(t, "max_norm", None) and hasattr(t, "weight")]
    limits = {id(table.weight): (float(table.max_norm), table.norm_type) for table in limited}
    return {name: limits[id(weight)] for name, weight in weights.items() if id(weight) in limits}


def search(*kinds: type) -> list[Any]:
    """Note the modules that were copied or unpickled, which no hook tells of, and find `kinds`."""
    noted = DistributedDataParallel, nn.SyncBatchNorm, AveragedModel, *TABLES
    found = instances(*noted, torch_private.compiled_class(), *kinds)
    for each in found:
        _note(each)
        if (inner := torch_private.compiled_inside(each)) is not None:
            _compiled.add(inner)
    return [each for each in found if isinstance(each, kinds)]


def announce(ddp: DistributedDataParallel) -> None:
    for listener in list(_listeners):
        listener.ddp_ran(ddp)


def note_compiled(module: nn.Module) -> None:
    _compiled.add(module)
    for listener in list(_listeners):
        listener.was_compiled(module)


@functools.cache
def begin() -> None:
    """Note the modules that there are, and from now on those that are built."""
    search()
    nn.modules.module.register_module_module_registration_hook(_registered)


def _registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    _note(parent)
    _note(child)
    if child is not None and isinstance(parent, torch_private.compiled_class()):
        note_compiled(child)


def _note(module: nn.Module | None) -> None:
    if isinstance(module, nn.SyncBatchNorm):
        _batch_norms.add(module)
    elif isinstance(module, AveragedModel):
        averages.add(module)
    elif isinstance(module, TABLES):
        _tables.add(module)
    elif isinstance(module, DistributedDataParallel) and module not in _ddps:
        _ddps.add(module)
        module.register_forward_pre_hook(_before_ddp)


@torch_private.outside_compiler
def _before_ddp(ddp: DistributedDataParallel, args: Any) -> None:
    if torch.is_grad_enabled():
        announce(ddp)
