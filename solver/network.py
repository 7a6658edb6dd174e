"""What an all-reduce costs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from ascwfbp.base import checks
from ascwfbp.solver.document import Document
from ascwfbp.solver.schedule import Transfer

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """Seconds by message size: monotone and piecewise linear through the given points.

    It is flat below the first point, and keeps its last slope above the last.
    """

    bytes: tuple[int, ...]
    seconds: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = checks.sequence(self.bytes, "a curve's bytes")
        times = checks.sequence(self.seconds, "a curve's seconds")
        checks.store(
            self,
            bytes=tuple(checks.whole(size, "a curve's bytes") for size in sizes),
            seconds=tuple(checks.amount(time, "a curve's seconds") for time in times),
        )
        if not sizes or len(sizes) != len(times):
            raise ValueError("a curve needs at least one point, and as many seconds as bytes")
        if any(right <= left for left, right in pairwise(self.bytes)):
            raise ValueError("a curve's bytes must increase from point to point")
        if any(right < left for left, right in pairwise(self.seconds)):
            raise ValueError("a curve's seconds must not decrease from point to point")

    @overload
    def __call__(self, size: float) -> float: ...

    @overload
    def __call__(self, size: NDArray[Any]) -> Floats: ...

    def __call__(self, size: float | NDArray[Any]) -> float | Floats:
        sizes = np.asarray(size, dtype=np.float64)
        beyond = np.maximum(sizes - self.bytes[-1], 0.0)
        seconds: Floats = np.interp(sizes, self.bytes, self.seconds) + beyond * self.last_slope
        return seconds if sizes.ndim else float(seconds)

    @property
    def last_slope(self) -> float:
        """Seconds per byte of the largest messages."""
        if len(self.bytes) == 1:
            return 0.0
        return (self.seconds[-1] - self.seconds[-2]) / (self.bytes[-1] - self.bytes[-2])

    def points_up_to(self, size: float) -> tuple[Floats, Floats]:
        """The corners of the curve from 0 to `size` bytes, both ends included."""
        sizes = np.array(sorted({0, size, *(m for m in self.bytes if m < size)}), dtype=np.float64)
        return sizes, self(sizes)


@dataclass(frozen=True)
class Network(Document):
    """The cost of all-reduces among `ranks` ranks.

    `alone(m)` is the whole time of one on an idle link. `link(m)` is the time for which it keeps
    the others off the link, which begins no sooner than `latency_seconds` after its start.
    """

    KIND: ClassVar[str] = "network"
    PARTS: ClassVar[dict[str, type]] = {"alone": Curve, "link": Curve}

    latency_seconds: float
    alone: Curve
    link: Curve
    ranks: int | None = None

    def __post_init__(self) -> None:
        checks.instance(self.alone, Curve, "alone")
        checks.instance(self.link, Curve, "link")
        checks.store(
            self,
            latency_seconds=checks.amount(self.latency_seconds, "latency_seconds"),
            ranks=None if self.ranks is None else checks.whole(self.ranks, "ranks", low=1),
        )

    @property
    def shards(self) -> int:
        """Into how many parts a sharded update is divided."""
        return self.ranks or 2

    def equivalent_bytes(self, transfer: Transfer) -> float:
        """The size of an all-reduce that costs as much. An all-gather is half of one."""
        if transfer.is_rows:
            return (transfer.sent_bytes or 0) * self.shards / 2
        return transfer.bytes / (2 if transfer.collective in ("reduce_scatter", "halves") else 1)

    @classmethod
    def linear(cls, latency_seconds: float, seconds_per_byte: float, contention: float) -> Network:
        """The ASC-WFBP model: m bytes take a + b*m, and two at once a + contention*b*m."""
        latency = checks.amount(latency_seconds, "the latency in seconds", high=1e6)
        per_byte = checks.amount(seconds_per_byte, "the seconds per byte", high=1)
        share = checks.amount(contention, "the contention", high=1000) / 2
        size = 2**30  # Large, so that adding the latency rounds away none of the slope.
        return cls(
            latency,
            alone=Curve((0, size), (latency, latency + per_byte * size)),
            link=Curve((0, size), (0.0, share * per_byte * size)),
        )


def scaled_curve(curve: Curve, start_up: float, rest: float) -> Curve:
    """With one factor on the smallest message's time, and another on what larger ones add."""
    first = curve.seconds[0]
    return Curve(curve.bytes, tuple(first * start_up + (s - first) * rest for s in curve.seconds))
