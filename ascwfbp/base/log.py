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
    for line in lines:
        _logger.info("%s", escaped(line), stacklevel=2)


_logger.addHandler(_UnlessHandled())
_logger.setLevel(_logger.level or logging.INFO)
