"""Measures what an all-reduce costs, alone and beside others, and fits the two curves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ascwfbp.solver import Curve, Network

SMALLEST_BYTES = 4 << 10
LARGEST_BYTES = 16 << 20
REPEATS = 3
TRIAL_SECONDS = 0.03
BUDGET_SECONDS = 3.0
NOISE = 0.1
SEEN_BANDWIDTH = 3.0  # Times the smallest message's time. Below it, latency hides the bandwidth.
USUAL_GROUPS, USUAL_BYTES = 12, 1 << 20
FAR_SECONDS = 0.01  # For the smallest all-reduce.
MOST_IDLE = 16  # The factor by which taking the latency out may shorten a noisy sample.
APART = 0.6  # Of the speed that lanes would have if they shared nothing.

Trial = Callable[[int, int, int], float]
"""`trial(bytes, lanes, count)` sends `count` all-reduces down each of `lanes` lanes at once.

It returns the seconds that the slowest rank took, so that all ranks choose the same next trial.
"""


@dataclass(frozen=True)
class Sample:
    """Seconds per all-reduce of one size, in each repeat."""

    bytes: int
    alone: tuple[float, ...]
    together: tuple[float, ...]
    at_once: int = 0  # How many began together, if each lane sent just one.


def measure(trial: Trial, lanes: int, largest_bytes: int) -> list[Sample]:
    """Time sizes that grow fourfold, up to `largest_bytes` or until the budget is spent.

    Messages go back to back, as in training. One message after a pause would be flattered by
    the burst that a rate limiter allows. Where latency is all that shows, it skips sizes, and
    goes on past the budget.
    """
    samples: list[Sample] = []
    size, spent = SMALLEST_BYTES, 0.0
    trial(size, lanes, 1)
    while True:
        first = trial(size, lanes, 1)  # Also opens TCP's window for this size.
        count = int(np.clip(TRIAL_SECONDS * lanes / max(first, 1e-6), 1, 16))
        each = max(count // lanes, 1)
        alone, together = [], []
        for _ in range(REPEATS):
            alone.append(trial(size, 1, count) / count)
            together.append(trial(size, lanes, each) / (each * lanes))
        samples.append(Sample(size, tuple(alone), tuple(together), lanes if each == 1 else 0))
        cost = first + sum(alone) * count + sum(together) * each * lanes
        spent += cost
        over_latency = float(np.median(alone) / np.median(samples[0].alone))
        growth = 4 if count == 1 else 1  # Until then, larger messages are only sent fewer times.
        is_spent = spent + growth * cost > BUDGET_SECONDS and over_latency > SEEN_BANDWIDTH
        largest = min(largest_bytes, LARGEST_BYTES)
        if (size >= largest or is_spent) and len(samples) >= 2:
            return samples
        is_far = count == 1 and len(samples) >= 2 and over_latency < 1 + NOISE
        size *= 16 if is_far and 4 * size < largest else 4


def needs_more_lanes(
    samples: Sequence[Sample], lanes: int, total_bytes: int, seconds: float
) -> bool:
    """Whether usual groups hardly slowed each other, yet are too slow to hide in `seconds`.

    Then one connection cannot fill the link, because it is capped or the ranks are far apart.
    """
    usual = [s for s in samples if s.bytes <= max(total_bytes // USUAL_GROUPS, USUAL_BYTES)]
    if not usual or total_bytes < USUAL_BYTES:
        return False
    alone, together = np.median(usual[-1].alone), np.median(usual[-1].together)
    is_slow = together * total_bytes / usual[-1].bytes > seconds
    return bool(is_slow and alone / together > APART * lanes)


def _even_out(sizes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Give one cost per byte to the sizes that fill the link, or a solver would chase the noise."""
    per_byte = seconds / sizes
    full = np.maximum.accumulate(per_byte <= per_byte.min() * (1 + NOISE))
    return np.maximum.accumulate(np.where(full, np.median(per_byte[full]) * sizes, seconds))


def fit(
    samples: list[Sample], ranks: int, by_hosts: Sequence[Sample] = (), hosts: int = 0
) -> Network:
    """`by_hosts` were timed with a reduction inside each of the `hosts` first."""
    network = _fit(samples, ranks)
    return network.with_hosts(hosts, _fit(by_hosts, ranks)) if by_hosts else network


def _with_open_windows(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Between distant ranks, TCP's windows are still opening in most repeats. The best counts."""
    if np.median(samples[0].alone) < FAR_SECONDS:
        return samples
    return [replace(s, alone=(min(s.alone),), together=(min(s.together),)) for s in samples]


def _without_start_up(samples: Sequence[Sample]) -> list[Sample]:
    """All-reduces that begin together leave the link idle for the latency, which the model adds."""
    least = samples[0]
    latency = max(float(np.median(least.alone) - np.median(least.together)), 0.0)
    if least.at_once > 1:  # Its own time together has a share of the latency.
        latency *= least.at_once / (least.at_once - 1)

    def on_link(sample: Sample) -> tuple[float, ...]:
        idle = latency / sample.at_once if sample.at_once else 0.0
        return tuple(max(each - idle, each / MOST_IDLE) for each in sample.together)

    return [replace(sample, together=on_link(sample)) for sample in samples]


def _fit(samples: Sequence[Sample], ranks: int) -> Network:
    """Medians against outliers, isotonic regression against noise, Theil-Sen for the last slope."""
    from scipy import optimize  # It takes a second to load, and only one rank needs it.

    samples = _without_start_up(_with_open_windows(samples))
    sizes = np.array([sample.bytes for sample in samples])
    alone = optimize.isotonic_regression([np.median(sample.alone) for sample in samples]).x
    link = optimize.isotonic_regression([np.median(sample.together) for sample in samples]).x
    link = _even_out(sizes, link)
    alone = np.maximum(alone, link)
    below, last = ((*sample.alone, *sample.together) for sample in samples[-2:])
    slope = float(np.median(np.subtract.outer(last, below)) / (sizes[-1] - sizes[-2]))
    # Past the last size a byte costs no more than it did on average, and no less than half that.
    average = float(link[-1] / sizes[-1])
    slope = min(max(slope, average / 2), average)
    one_flow = float((alone[-1] - alone[0]) / (sizes[-1] - sizes[0]))  # More, under a cap.

    def curve(seconds: np.ndarray, per_byte: float) -> Curve:
        beyond = float(seconds[-1]) + per_byte * int(sizes[-1])
        return Curve((*sizes.tolist(), 2 * int(sizes[-1])), (*seconds.tolist(), beyond))

    curves = curve(alone, max(slope, one_flow)), curve(link, slope)
    return Network(float(alone[0] - link[0]), *curves, ranks)
