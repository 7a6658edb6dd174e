"""Holds every packet between hosts for a while, as distance would.

Many kernels lack netem. A TAP device with offloads hands over packets of 64 KiB, few enough for
Python to carry, whereas VDE's wire takes frames of 1.5 kB.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections import deque

from ascwfbp.commands.processes import CommandError

# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x01, 0x02
_LARGEST_PACKET = 1 << 17


def start_wire(name: str, seconds: float) -> None:
    """Make a device that, for as long as this process lives, receives late what it is sent."""
    try:
        tap = os.open("/dev/net/tun", os.O_RDWR)
        flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
        fcntl.ioctl(tap, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    except OSError as error:
        raise CommandError(
            f"--delay needs /dev/net/tun ({error.strerror}). Run `sudo modprobe tun`, and give a "
            "container --device /dev/net/tun."
        ) from None
    threading.Thread(target=_carry, args=(tap, seconds), daemon=True).start()


def _carry(tap: int, seconds: float) -> None:
    with contextlib.suppress(PermissionError):  # Or packets also wait for a turn on a busy core.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    held: deque[tuple[float, bytes]] = deque()
    while True:
        pause = max(held[0][0] - time.monotonic(), 0) if held else None
        if select.select([tap], [], [], pause)[0]:
            held.append((time.monotonic() + seconds, os.read(tap, _LARGEST_PACKET)))
        while held and held[0][0] <= time.monotonic():
            os.write(tap, held.popleft()[1])
