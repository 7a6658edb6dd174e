"""Every use of a private torch name. tests/test_torch_private.py fails when one of them moves."""

from __future__ import annotations

import operator
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""A count of the in-place changes to a tensor."""


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory, plus a constant."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def backward_id() -> int:
    """Identifies the running backward pass. A nested pass has its own number."""
    return int(torch._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enclosing_node() -> Any:
    """In an `after_backward` callback, the node that started this pass, if the pass is nested."""
    return torch._C._current_autograd_node()


def note_step(optimizer: Any) -> None:
    """Tell the LR schedulers that watch this optimizer that it has stepped."""
    optimizer._opt_called = True


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A Gloo group with one worker, so that its operations run in the order given."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._timeout = timeout
    options._threads = 1
    options._devices = [backend.create_device(hostname=address)]
    return backend(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    backend: Any = dist.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    options.is_high_priority_stream = True
    return backend(store, rank, size, options)


def end_nccl_group(group: Any) -> None:
    """Free the communicator without waiting for the other ranks."""
    (getattr(group, "abort", None) or group._shutdown)()
