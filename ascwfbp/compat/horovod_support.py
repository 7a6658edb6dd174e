"""What we rely on inside Horovod 0.28.1, its last release. Horovod itself stays optional."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ascwfbp.base.errors import CommunicationError

# The values of hvd.Average, hvd.Sum and hvd.Adasum.
OPS = {0: "average", 1: "sum", 2: "adasum"}
REST_MILLISECONDS = 250
_resting_for: set[int] = set()


def loaded() -> Any:
    """`horovod.torch` if the script has imported it and its extension is built, else None."""
    hvd = sys.modules.get("horovod.torch")
    return hvd if hasattr(hvd, "is_initialized") else None


def exit_handler() -> Callable[[], object] | None:
    """What `hvd.init()` has given to atexit."""
    hvd = loaded()
    return hvd.mpi_ops._basics.shutdown if hvd and hvd.is_initialized() else None


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


class _Handles(dict[int, Any]):
    """Horovod's table of running collectives, which also counts those of CUDA tensors."""

    on_gpu = 0

    def __setitem__(self, handle: int, tensors: Any) -> None:
        first = tensors[0][0] if isinstance(tensors[0], list | tuple) else tensors[0]
        self.on_gpu += getattr(first, "is_cuda", False)
        super().__setitem__(handle, tensors)


def generation() -> _Handles:
    """An object that every `hvd.init()` replaces."""
    operations = loaded().mpi_ops
    if not isinstance(operations._handle_map, _Handles):
        operations._handle_map = _Handles(operations._handle_map)
    handles: _Handles = operations._handle_map
    return handles


def has_nccl() -> bool:
    hvd = loaded()
    return bool(hvd and hvd.is_initialized() and hvd.nccl_built())


def nccl_launches() -> int:
    return generation().on_gpu if has_nccl() else 0


def let_rest(owner: object, rest: bool) -> None:
    """While any owner asks for it, Horovod's thread sleeps when it has no work, and does not poll.

    Only the build that `ascwfbp install-horovod` makes can. Its collectives wake it at once.
    """
    rest = rest and os.environ.get("ASCWFBP_HOROVOD_REST") != "0"
    (_resting_for.add if rest else _resting_for.discard)(id(owner))
    if (hvd := loaded()) is not None:
        library = hvd.mpi_ops._basics.MPI_LIB_CTYPES
        if hasattr(library, "horovod_set_rest_milliseconds"):
            library.horovod_set_rest_milliseconds(REST_MILLISECONDS if _resting_for else 0)


def is_no_compression(compression: Any) -> bool:
    return compression is None or (loaded() and compression is loaded().Compression.none)


@functools.cache
def recoverable_error() -> type[CommunicationError]:
    """Elastic Horovod recovers from its own error type alone, so ours has to be one."""
    bases = (CommunicationError, loaded().HorovodInternalError)
    return type("CommunicationError", bases, {"__module__": "ascwfbp"})


def state_broadcast_in(frame: FrameType) -> dict[str, Any] | None:
    """The variables of `hvd.broadcast_optimizer_state`, if that is what the frame is running."""
    hvd = loaded()
    if hvd and frame.f_code is hvd.functions.broadcast_optimizer_state.__code__:
        return frame.f_locals
    return None


def start_join(device: int) -> int:
    """The first half of `hvd.join()`, which does not block. Returns a Horovod handle."""
    import torch

    operations = loaded().mpi_ops
    last_rank = torch.tensor(-1, dtype=torch.int, device="cpu")
    handle: int = operations.mpi_lib.horovod_torch_join(last_rank, device)
    operations._handle_map[handle] = (None, last_rank)
    return handle
