"""What NCCL lanes need of the environment, which is the only way to tell NCCL and its watchdog."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ascwfbp.compat import devices, horovod_support, torch_private
from ascwfbp.compat.versions import torch_is_at_least

LEAST_TORCH = "2.6"  # Before it, a failed operation counts as finished, and nothing raises.
ORDER, ORDERING_NCCL = "NCCL_LAUNCH_ORDER_IMPLICIT", (2, 26)

# torch reads these as it builds a group, so the script's own groups keep the script's settings.
# By default its watchdog meets a network error by sleeping for a minute and killing the process.
FOR_GROUPS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # It would turn the error handling back on.
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # It would leave no watchdog to report results.
}
_lock = threading.Lock()


def why_unusable() -> str:
    if not dist.is_nccl_available():
        return f"torch {torch.__version__} was built without NCCL"
    if not torch_is_at_least(LEAST_TORCH):
        return (
            f"torch {torch.__version__} does not report NCCL's failures, as {LEAST_TORCH} and "
            "later do"
        )
    return ""


def prepare(interface: str | None) -> None:
    """Call early: NCCL reads these once, at its first use in the process, whoever makes it."""
    if not why_unusable() and devices.gpu_count():
        set_defaults(interface)


def set_defaults(interface: str | None) -> None:
    """It asks nothing of CUDA, whose devices the script may yet choose."""
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    if not (torch_private.launches("nccl") or horovod_support.has_nccl()):
        os.environ.setdefault(ORDER, "1")
        if interface is not None:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def orders_launches() -> bool:
    """Whether the GPU starts the kernels of several groups in the order of their launches."""
    return os.environ.get(ORDER) == "1" and devices.nccl_version() >= ORDERING_NCCL


def interface_name() -> str:
    return os.environ.get("NCCL_SOCKET_IFNAME", "").lstrip("=") or "NCCL's choice of interface"


@contextlib.contextmanager
def for_new_group() -> Iterator[None]:
    with _lock:
        before = {name: os.environ[name] for name in FOR_GROUPS if name in os.environ}
        os.environ.update(FOR_GROUPS)
        try:
            yield
        finally:
            for name in FOR_GROUPS:
                del os.environ[name]
            os.environ.update(before)
