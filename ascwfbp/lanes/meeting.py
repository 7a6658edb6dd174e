"""Brings a job's ranks to one store, and settles the address that each rank's lanes listen on."""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from ascwfbp.deadlines import within
from ascwfbp.lanes.interface import find_interface
from ascwfbp.world import World

SAME_ORDER = "Every rank must build its optimizers, and call broadcasts, in the same order."


class Meeting(NamedTuple):
    store: dist.Store
    interface: str
    address: str


class MeetingError(Exception):
    """Its text says why the ranks did not meet, and the fix."""


def meet(world: World, timeout: float, interface: str | None) -> Meeting:
    """Start a store on rank 0, listening on the job's interface alone, and bring all to it."""
    interface, address = find_interface(interface)
    patience = timedelta(seconds=timeout)
    store, message = None, b""
    if world.rank == 0:
        listener = socket.create_server((address, 0), backlog=4096)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=patience,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=torch.__version__ >= "2.13",  # Older ones may refuse a ready socket.
        )
        message = f"{address} {port}".encode()
    try:
        host, number = world.share(message, timeout).decode().split()
    except TimeoutError:
        raise MeetingError(f"Not every rank came within {timeout:g} s. {SAME_ORDER}") from None
    try:
        store = store or within(timeout, lambda: dist.TCPStore(host, int(number), timeout=patience))
    except (TimeoutError, RuntimeError) as error:
        raise MeetingError(
            f"{error}. If {interface} ({address}) does not lead to {host}, set interface=."
        ) from None
    return Meeting(store, interface, address)
