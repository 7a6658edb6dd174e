"""The errors that a job's ranks raise together."""

from __future__ import annotations

from collections.abc import Sequence


class CommunicationError(RuntimeError):
    """A rank died, froze or did not arrive in time. No update was applied for this step."""


class MismatchError(ValueError, RuntimeError):
    """The ranks disagree on their parameters, options, schedule, step number or weights."""


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
