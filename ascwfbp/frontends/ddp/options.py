"""The options that the wrapper shares with `Optimizer`, and with the doors that are built on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ascwfbp.engine.config import Config, read_schedule

OPTIONS = ("schedule", "lanes", "transport", "interface", "timeout", "wire")
Options = Mapping[str, Any]


def read_options(given: Options) -> dict[str, Any]:
    """Those that were given, with a saved schedule loaded."""
    options = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(options.keys() - set(OPTIONS)):
        raise TypeError(f"ascwfbp has no option {unknown[0]!r} here. Use {', '.join(OPTIONS)}.")
    if "schedule" in options:
        options["schedule"] = read_schedule(options["schedule"])
    return options


def wrappers_config(options: Options) -> Config:
    return Config(sync="backward", **options)
