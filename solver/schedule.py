"""The plan that the solver writes and that the simulator and the runtime follow."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from ascwfbp.base import checks
from ascwfbp.base.text import count_text
from ascwfbp.solver.document import OPTIONAL, Document

MAX_LANES = 16
CUT_BYTES = 16  # The solver cuts a tensor only at multiples of this, which suits every dtype.
NARROW = ("bf16", "int8", "int4")  # The formats that round.
FORMATS = ("lossless", *NARROW)

_CHOICES = {
    "collective": ("all_reduce", "reduce_scatter", "rows", "tied_rows", "halves"),
    "algorithm": ("auto", "hosts"),
    "needed_at": ("step", "forward"),
}


@dataclass(frozen=True)
class Slice:
    """The bytes [start_byte, stop_byte) of a tensor."""

    tensor: str
    start_byte: int
    stop_byte: int

    def __post_init__(self) -> None:
        of = f"of {checks.text(self.tensor, 'the tensor of a slice')[:200]!r}"
        start = checks.whole(self.start_byte, f"start_byte {of}")
        stop = checks.whole(self.stop_byte, f"stop_byte {of}", low=start)
        checks.store(self, start_byte=start, stop_byte=stop)

    @property
    def bytes(self) -> int:
        return self.stop_byte - self.start_byte


@dataclass(frozen=True)
class Transfer:
    """One collective on one lane, over its slices packed end to end.

    "rows" carries the touched rows of one table, for which a rank usually sends `sent_bytes`.
    "tied_rows" carries what a table gets after earlier all-reduces took its head's share.
    "halves" is an all-reduce whose all-gather waits until `step()`.
    The algorithm "hosts" reduces inside each host first, where hosts have several ranks.
    `wire` is the format in which its values cross the link, if they do not go as they are.
    """

    PARTS: ClassVar[dict[str, type]] = {"slices": Slice}

    slices: tuple[Slice, ...]
    lane: int = 0
    collective: str = "all_reduce"
    algorithm: str = "auto"
    needed_at: str = "step"
    sent_bytes: int | None = field(default=None, metadata=OPTIONAL)
    wire: str | None = field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        checks.store(
            self,
            slices=checks.instances(self.slices, Slice, "slices"),
            lane=checks.whole(self.lane, "lane", high=MAX_LANES - 1),
        )
        if not self.slices:
            raise ValueError("a transfer needs at least one slice")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"unknown {name} {checks.show(value)}: use {', '.join(choices)}")
        if self.wire is not None:
            check_format(self.wire)
        if self.is_rows:
            if self.wire is not None:
                raise ValueError("rows travel as they are: leave wire out")
            checks.store(self, sent_bytes=checks.whole(self.sent_bytes or 0, "sent_bytes"))
            if len(self.slices) > 1 or self.needed_at != "step":
                raise ValueError("a transfer of rows has one slice, and is needed at 'step'")
        elif self.sent_bytes is not None:
            raise ValueError(f"sent_bytes is for rows, and this is {self.collective}: leave it out")

    @property
    def is_rows(self) -> bool:
        return self.collective in ("rows", "tied_rows")

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of its tensors, each once."""
        return tuple(dict.fromkeys(part.tensor for part in self.slices))

    @property
    def bytes(self) -> int:
        """The size of its gradients. `Network.equivalent_bytes` is what sending them costs."""
        return sum(part.bytes for part in self.slices)


@dataclass(frozen=True)
class Schedule(Document):
    """Transfers in the order that every rank issues them. Each byte of a tensor goes once.

    `step_seconds` is the predicted time of a whole step, and `lower_bound_seconds` what the
    solver proved that no other choice open to it can beat.
    """

    KIND: ClassVar[str] = "schedule"
    NEWEST_VERSION: ClassVar[int] = 4
    PARTS: ClassVar[dict[str, type]] = {"transfers": Transfer}

    transfers: tuple[Transfer, ...]
    strategy: str = "custom"
    step_seconds: float | None = None
    lower_bound_seconds: float | None = None

    def __post_init__(self) -> None:
        checks.store(self, transfers=checks.instances(self.transfers, Transfer, "transfers"))
        checks.text(self.strategy, "strategy")
        for name in ("step_seconds", "lower_bound_seconds"):
            if (value := getattr(self, name)) is not None:
                checks.store(self, **{name: checks.amount(value, name)})
        spans: dict[str, list[tuple[int, int]]] = {}
        for transfer in self.transfers:
            for part in transfer.slices if transfer.collective != "tied_rows" else ():
                spans.setdefault(part.tensor, []).append((part.start_byte, part.stop_byte))
        for tensor, pieces in spans.items():
            _check_tiling(tensor, pieces)
        for name in (t.tensors[0] for t in self.transfers if t.collective == "rows"):
            if len(spans[name]) > 1:
                raise ValueError(f"{checks.show(name)} travels as rows, so it cannot be cut")
        for name in self.tied:
            *kinds, last = (t.collective for t in self.transfers if name in t.tensors)
            if set(kinds) != {"all_reduce"} or last != "tied_rows":
                raise ValueError(
                    f"the tied rows of {checks.show(name)} must follow its all-reduces"
                )
        if self.sharded and self.halved:
            raise ValueError("a sharded schedule gathers weights, so it has no halves")

    @property
    def format_version(self) -> int:
        if self.formats:
            return 4
        if self._is_mixed or self.by_hosts:
            return 3
        return 2 if self.overlaps or self.sharded else 1

    @property
    def lanes(self) -> int:
        """How many lanes a runtime needs for it: at least one."""
        return 1 + max((transfer.lane for transfer in self.transfers), default=0)

    @property
    def overlaps(self) -> bool:
        """Whether any transfer may still be travelling when `step()` returns."""
        return any(transfer.needed_at == "forward" for transfer in self.transfers)

    @property
    def sharded(self) -> bool:
        """Whether the ranks share out the update of any group."""
        return any(transfer.collective == "reduce_scatter" for transfer in self.transfers)

    @property
    def halved(self) -> bool:
        return any(transfer.collective == "halves" for transfer in self.transfers)

    @property
    def by_hosts(self) -> int:
        """How many transfers are reduced inside each host first."""
        return sum(transfer.algorithm == "hosts" for transfer in self.transfers)

    @property
    def formats(self) -> dict[str, int]:
        """How many transfers are coded in each format that it uses, from the most exact on."""
        counts = Counter(transfer.wire for transfer in self.transfers)
        return {wire: counts[wire] for wire in FORMATS if wire in counts}

    @property
    def _is_mixed(self) -> bool:
        kinds = {transfer.collective for transfer in self.transfers}
        return not (kinds <= {"all_reduce"} or kinds == {"reduce_scatter"})

    @property
    def tied(self) -> list[str]:
        """The tables that travel in two shares."""
        return [t.tensors[0] for t in self.transfers if t.collective == "tied_rows"]

    @property
    def outline(self) -> str:
        """Its groups, lanes and kinds, in a few words."""
        kinds = Counter(transfer.collective for transfer in self.transfers)
        words = [f"{count_text(len(self.transfers), 'group')} on {count_text(self.lanes, 'lane')}"]
        words += ["overlapped"] * self.overlaps + ["sharded"] * self.sharded
        words += [f"{count} as {kind}" for kind, count in kinds.items() if self._is_mixed]
        words += [f"with {self.by_hosts} by hosts"] * bool(self.by_hosts)
        words += [f"{count} {wire}" for wire, count in self.formats.items()]
        return ", ".join(words)

    @property
    def tensor_bytes(self) -> dict[str, int]:
        """The size of each tensor, in order of first appearance."""
        sizes: dict[str, int] = {}
        for transfer in self.transfers:
            for part in transfer.slices if transfer.collective != "tied_rows" else ():
                sizes[part.tensor] = sizes.get(part.tensor, 0) + part.bytes
        return sizes

    @property
    def sent_bytes(self) -> int:
        """The size of the gradients, where rows count for what a rank sends of them."""
        return sum(t.bytes if t.sent_bytes is None else t.sent_bytes for t in self.transfers)

    @property
    def gap(self) -> float | None:
        """How far the step is above the bound, as a fraction of the bound."""
        step, bound = self.step_seconds, self.lower_bound_seconds
        if step is None or bound is None:
            return None
        if step <= bound:
            return 0.0
        return step / bound - 1 if bound else math.inf


def check_format(wire: object) -> None:
    if wire not in FORMATS:
        raise ValueError(f"unknown wire {checks.show(wire)}: use {', '.join(FORMATS)}")


def _check_tiling(tensor: str, spans: list[tuple[int, int]]) -> None:
    covered = 0
    for start, stop in sorted(spans):
        if start > covered:
            raise ValueError(f"bytes {covered} to {start} of {checks.show(tensor)} are never sent")
        if start < covered:
            raise ValueError(f"byte {start} of {checks.show(tensor)} is sent more than once")
        if start == stop and len(spans) > 1:
            raise ValueError(f"{checks.show(tensor)} has an empty slice beside others")
        covered = stop
