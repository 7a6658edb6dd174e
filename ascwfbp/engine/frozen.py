"""Notices parameters that have been frozen, whose groups would carry zeros for ever."""

from __future__ import annotations

from ascwfbp.reducer import Entry

PATIENCE_ROUNDS = 16
LEAST_SHARE = 0.05  # Of the bytes. Less is not worth tuning again.


class Frozen:
    """It waits twice as long each time, so a script that freezes in turns is soon left alone."""

    def __init__(self) -> None:
        self.is_due = False
        self._patience = PATIENCE_ROUNDS
        self._rounds: dict[Entry, int] = {}  # For which each has been frozen, with no gradient.

    def round_ended(self, entries: list[Entry], used: list[bool]) -> None:
        pairs = () if all(used) or not any(used) else zip(entries, used, strict=True)
        idle = [entry for entry, is_used in pairs if not (is_used or entry.parameter.requires_grad)]
        self._rounds = {entry: self._rounds.get(entry, 0) + 1 for entry in idle}
        spared = _bytes(self._ripe())
        self.is_due = spared > 0 and spared >= LEAST_SHARE * _bytes(entries)

    def drop(self, layout: dict[str, Entry]) -> dict[str, Entry]:
        """The layout without those that have been frozen for long."""
        ripe = set(self._ripe())
        self._patience *= 2 if ripe else 1
        self.is_due, self._rounds = False, {}
        return {name: entry for name, entry in layout.items() if entry not in ripe}

    def _ripe(self) -> list[Entry]:
        return [entry for entry, rounds in self._rounds.items() if rounds >= self._patience]


def _bytes(entries: list[Entry]) -> int:
    return sum(entry.template.nbytes for entry in entries)
