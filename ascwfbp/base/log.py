"""The logger `ascwfbp`. Its news shows on standard error until the script sets up logging."""

from __future__ import annotations

import logging

from ascwfbp.base.checks import escaped
from ascwfbp.base.text import tell

_logger = logging.getLogger("ascwfbp")


class _UnlessHandled(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _logger.handlers == [self] and not (_logger.propagate and logging.root.handlers):
            tell(f"ascwfbp: {record.getMessage()}")


def say(*lines: str) -> None:
    """Python's default level would hide the news, so only another one is inherited."""
    chosen = _logger.level
    if not chosen and logging.root.level == logging.WARNING:
        _logger.setLevel(logging.INFO)
    for line in lines:
        _logger.info("%s", escaped(line), stacklevel=2)
    _logger.setLevel(chosen)


_logger.addHandler(_UnlessHandled())
