"""What an all-reduce costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from ascwfbp.base import checks
from ascwfbp.solver.document import OPTIONAL, Document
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

    @property
    def bytes_per_second(self) -> float:
        """Of the largest message, which must take some time."""
        return self.bytes[-1] / self.seconds[-1]

    def points_up_to(self, size: float) -> tuple[Floats, Floats]:
        """The corners of the curve from 0 to `size` bytes, both ends included."""
        sizes = np.array(sorted({0, size, *(m for m in self.bytes if m < size)}), dtype=np.float64)
        return sizes, self(sizes)


@dataclass(frozen=True)
class HostCosts:
    """As `Network`, for all-reduces that are reduced inside each of the `hosts` first."""

    PARTS: ClassVar[dict[str, type]] = {"alone": Curve, "link": Curve}

    hosts: int
    latency_seconds: float
    alone: Curve
    link: Curve

    def __post_init__(self) -> None:
        _check_costs(self)
        checks.store(self, hosts=checks.whole(self.hosts, "hosts", low=2))


@dataclass(frozen=True)
class Network(Document):
    """The cost of all-reduces among `ranks` ranks.

    `alone(m)` is the whole time of one on an idle link. `link(m)` is the time for which it keeps
    the others off the link, which begins no sooner than `latency_seconds` after its start.
    """

    KIND: ClassVar[str] = "network"
    NEWEST_VERSION: ClassVar[int] = 2
    PARTS: ClassVar[dict[str, type]] = {"alone": Curve, "link": Curve, "by_hosts": HostCosts}

    latency_seconds: float
    alone: Curve
    link: Curve
    ranks: int | None = None
    by_hosts: HostCosts | None = field(default=None, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        _check_costs(self)
        if self.ranks is not None:
            checks.store(self, ranks=checks.whole(self.ranks, "ranks", low=1))
        if self.by_hosts is not None:
            checks.instance(self.by_hosts, HostCosts, "by_hosts")
            hosts, ranks = self.by_hosts.hosts, self.ranks
            if ranks is None or ranks % hosts or ranks == hosts:
                raise ValueError(
                    f"by_hosts has {hosts} hosts, so ranks must be {2 * hosts} or a larger "
                    f"multiple of {hosts}, not {ranks}"
                )

    @property
    def format_version(self) -> int:
        return 1 if self.by_hosts is None else 2

    def with_hosts(self, hosts: int, costs: Network) -> Network:
        by_hosts = HostCosts(hosts, costs.latency_seconds, costs.alone, costs.link)
        return replace(self, by_hosts=by_hosts)

    def for_algorithm(self, algorithm: str) -> Network:
        """The costs of one way alone. Where there are no hosts to reduce by, both are alike."""
        way = self.by_hosts if algorithm == "hosts" and self.by_hosts else self
        return Network(way.latency_seconds, way.alone, way.link, self.ranks)

    def at_best(self) -> Network:
        """With one way, which at each size costs no more than either."""
        if (way := self.by_hosts) is None:
            return self
        latency = min(self.latency_seconds, way.latency_seconds)
        return Network(
            latency, _lower(self.alone, way.alone), _lower(self.link, way.link), self.ranks
        )

    def changed(self, change: Callable[[Network], Network]) -> Network:
        """With a change made to each way."""
        plain = change(self.for_algorithm("auto"))
        if self.by_hosts is None:
            return plain
        return plain.with_hosts(self.by_hosts.hosts, change(self.for_algorithm("hosts")))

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


def _check_costs(costs: Network | HostCosts) -> None:
    checks.instance(costs.alone, Curve, "alone")
    checks.instance(costs.link, Curve, "link")
    checks.store(costs, latency_seconds=checks.amount(costs.latency_seconds, "latency_seconds"))


def _lower(one: Curve, other: Curve) -> Curve:
    """Under both: where they cross between two corners, it takes the straight way."""
    sizes = np.array(sorted({*one.bytes, *other.bytes}))
    seconds = np.maximum.accumulate(np.minimum(one(sizes), other(sizes)))
    beyond = seconds[-1] + min(one.last_slope, other.last_slope) * (sizes[-1] + 1)
    return Curve((*sizes.tolist(), 2 * int(sizes[-1]) + 1), (*seconds.tolist(), float(beyond)))


def scaled_curve(curve: Curve, start_up: float, rest: float) -> Curve:
    """With one factor on the smallest message's time, and another on what larger ones add."""
    first = curve.seconds[0]
    return Curve(curve.bytes, tuple(first * start_up + (s - first) * rest for s in curve.seconds))
