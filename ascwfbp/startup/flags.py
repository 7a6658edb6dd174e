"""The wrapper's options as flags, for `ascwfbp.run` and `ascwfbp compare`."""

from __future__ import annotations

import argparse
import os
from typing import Any

FLAGS: dict[str, tuple[type, str]] = {
    "wire": (str, "exact (the default), or round gradients on the link: bf16, int8, int4 or auto"),
    "schedule": (str, "a strategy, or a saved schedule (default: optimal)"),
    "lanes": (int, "how many all-reduces may run at once (default: the solver's choice)"),
    "transport": (str, "gloo, mpi or nccl (default: nccl if each rank has a GPU, else gloo)"),
    "interface": (str, "the network interface (default: the launcher's choice)"),
    "timeout": (float, "the longest wait for the other ranks, in seconds (default: 600)"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for name, (kind, text) in FLAGS.items():
        parser.add_argument(f"--{name}", type=kind, help=text)


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """Checked now, since a job may load for minutes before it builds its wrapper."""
    options = {name: value for name in FLAGS if (value := getattr(args, name)) is not None}
    if options:  # That loads torch, which takes seconds.
        from ascwfbp.frontends.ddp.options import read_options, wrappers_config

        if not isinstance(wrappers_config(read_options(options)).schedule, str):
            options["schedule"] = os.path.abspath(options["schedule"])
    return options
