"""What a process does about its request, once torch has loaded."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from ascwfbp import startup
from ascwfbp.base.text import tell
from ascwfbp.compat import launchers
from ascwfbp.frontends.ddp.options import read_options
from ascwfbp.frontends.ddp.torch_private import substitute
from ascwfbp.frontends.ddp.wrapper import DistributedDataParallel
from ascwfbp.lanes import nccl_settings
from ascwfbp.startup.probe import Probe


def apply(torch: Any) -> None:
    request = startup.request()
    if (options := request.get("options")) is not None:
        DistributedDataParallel.defaults = read_options(options)
        substitute(DistributedDataParallel)
        nccl_settings.set_defaults(options.get("interface"))
    if (probe := request.get("probe")) is not None:
        Probe(**probe)
    elif request.get("script") == os.getpid():
        atexit.register(_say_if_unused)


def _say_if_unused() -> None:
    launch = launchers.find_launch()
    has_failed = hasattr(sys, "last_value")
    if launch and launch.rank == 0 and not (DistributedDataParallel.built or has_failed):
        tell("ascwfbp.run: the script built no DistributedDataParallel, so nothing was changed")
