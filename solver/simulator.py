"""Times any schedule. These recurrences are the definition of the cost model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ascwfbp.base import checks
from ascwfbp.solver.extrapolate import with_backward
from ascwfbp.solver.network import Network
from ascwfbp.solver.schedule import NARROW, Schedule, Transfer
from ascwfbp.solver.training_thread import Arrival, TrainingThread
from ascwfbp.solver.workload import Workload

NORM_PASSES = 2  # To measure and scale the gradients takes about as long as packing them twice.
LEAST_SPEED = 0.5  # The system gives the training thread at least its even share of a core.
MOVE_SECONDS = 0.0004  # Of processor time, for a coded exchange of any size.
TURN_SECONDS = 0.004  # A time slice or two.


@dataclass(frozen=True)
class Span:
    """When a transfer was packed, issued and finished, from the start of the step."""

    ready_seconds: float
    start_seconds: float
    end_seconds: float


@dataclass(frozen=True)
class Timeline:
    """One step of the steady state, from the return of the previous `step()`.

    `transfers` has a span for each transfer of the schedule, and so has `gathers` if any is
    gathered. Those that the next forward awaits may end after `step_seconds`. `waits` are the
    intervals of this step in which the training thread is blocked.
    """

    transfers: tuple[Span, ...]
    step_seconds: float
    gathers: tuple[Span, ...] = ()
    waits: tuple[tuple[float, float], ...] = ()
    backward_start_seconds: float = 0.0
    backward_end_seconds: float = 0.0


def simulate(schedule: Schedule, workload: Workload, network: Network) -> Timeline:
    """Time a step. The schedule must send the workload's gradients, in any slices and order."""
    _check_match(schedule, workload)
    workload = _while_coding(schedule, workload, network)
    if schedule.overlaps or schedule.sharded or schedule.halved:
        return _cycle(schedule, workload, network)
    ready = [gradient.ready_seconds for gradient in workload.gradients]
    spans = _Link(schedule, workload, network).send(
        schedule.transfers, _packed(schedule, workload, ready)
    )
    compute = workload.compute_seconds
    finish = max([compute, *(span.end_seconds for span in spans)])
    return Timeline(
        tuple(spans),
        finish + workload.update_seconds,
        waits=((compute, finish),) if finish > compute else (),
        backward_start_seconds=workload.forward_seconds,
        backward_end_seconds=compute,
    )


def bytes_beside_backward(schedule: Schedule, workload: Workload, network: Network) -> float:
    """What the link has carried when backward ends."""
    timeline, sent = simulate(schedule, workload, network), 0.0
    end = timeline.backward_end_seconds
    for transfer, span in zip(schedule.transfers, timeline.transfers, strict=True):
        if span.start_seconds < end:
            share = (end - span.start_seconds) / (max(span.end_seconds, end) - span.start_seconds)
            sent += share * _link_bytes(transfer, workload, network)
    return sent


class _Link:
    """The link and its lanes, which carry transfers in the order of issue."""

    def __init__(self, schedule: Schedule, workload: Workload, network: Network) -> None:
        self.workload, self.network = workload, network
        self.free = [0.0] * schedule.lanes
        self.start = self.link_free = 0.0

    def send(self, transfers: Sequence[Transfer], ready_seconds: Sequence[float]) -> list[Span]:
        job = self.workload, self.network
        sizes = np.array([_link_bytes(transfer, *job) for transfer in transfers], dtype=np.float64)
        ways = {name: self.network.for_algorithm(name) for name in {t.algorithm for t in transfers}}
        costs = {
            name: (way.latency_seconds, way.alone(sizes).tolist(), way.link(sizes).tolist())
            for name, way in ways.items()
        }
        spans, turn = [], turn_seconds(self.workload)
        for at, (transfer, ready) in enumerate(zip(transfers, ready_seconds, strict=True)):
            latency, alone, link = costs[transfer.algorithm]
            self.start = max(ready, self.free[transfer.lane], self.start)
            coding = _coding_seconds(transfer, *job) / 2  # Before the link, and as much after it.
            began = self.start + coding + _moves(transfer, self.workload) * (latency + turn)
            self.link_free = max(self.link_free, began + latency) + link[at]
            self.free[transfer.lane] = max(self.link_free, began + alone[at]) + coding
            spans.append(Span(ready, self.start, self.free[transfer.lane]))
        return spans


def _link_bytes(transfer: Transfer, workload: Workload, network: Network) -> float:
    return network.equivalent_bytes(transfer) * workload.share(transfer)


def turn_seconds(workload: Workload) -> float:
    """For how long a coded exchange waits for a core, where it shares one with compute."""
    shares_cores = bool(workload.send_seconds_per_byte)
    return min(TURN_SECONDS, workload.compute_seconds / 32) * shares_cores


def _moves(transfer: Transfer, workload: Workload) -> int:
    """How many exchanges a coded transfer takes."""
    return 0 if workload.share(transfer) == 1 else 1 + (transfer.collective == "all_reduce")


def _coding_seconds(transfer: Transfer, workload: Workload, network: Network) -> float:
    """Over both halves, a rank encodes and decodes about as much as it has between the hosts."""
    if transfer.wire is None:
        return 0.0
    own = network.by_hosts.hosts / network.shards if network.by_hosts else 1.0
    size, cost = own * network.equivalent_bytes(transfer), workload.codec(transfer.wire)
    return size * cost.seconds_per_byte + _moves(transfer, workload) * MOVE_SECONDS


def _while_coding(schedule: Schedule, workload: Workload, network: Network) -> Workload:
    """Codecs share the device with compute. Backward takes longer by those that run beside it."""
    if not (schedule.formats and workload.backward_seconds):
        return workload
    transfers = schedule.transfers
    coding = sum(_coding_seconds(transfer, workload, network) for transfer in transfers)
    wire = network.at_best().link(sum(_link_bytes(t, workload, network) for t in transfers))
    return with_backward(workload, 1 + coding / max(wire, workload.backward_seconds))


def _cycle(schedule: Schedule, workload: Workload, network: Network) -> Timeline:
    """Run a backward, `step()` and the next forward, which leaves the link idle again."""
    transfers = schedule.transfers
    ready, needed, backward_end = workload.within_cycle()
    link = _Link(schedule, workload, network)
    spans = link.send(transfers, _packed(schedule, workload, ready.tolist()))
    thread = TrainingThread(backward_end, _busy_speed(transfers, workload, network))
    thread.wait_until(backward_end + network.alone(0))
    gathers: list[Span] = []
    update = workload.update_seconds
    if schedule.sharded or schedule.halved or workload.reads:
        thread.wait_until(max(span.end_seconds for span in spans))
    if workload.reads == "norm" and not schedule.sharded:
        # Its passes are part of the update. The norms' exchange and the step's vote are not.
        clipping = min(update, NORM_PASSES * workload.pack_seconds_per_byte * workload.bytes)
        thread.wait_until(thread.work(clipping) + 2 * network.alone(0))
        update -= clipping
    if schedule.sharded:
        gathers = _update_and_gather(transfers, update, thread, link)
        updates = [0.0] * len(transfers)
    else:
        if schedule.halved:
            gathers = _gather(transfers, "halves", [thread.now] * len(transfers), link)
            gathers = _sharing_evenly(transfers, gathers, link)
        updates = _shares(_completed_bytes(schedule, gathers or spans), update)

    needed_at = dict(zip((g.name for g in workload.gradients), needed.tolist(), strict=True))
    arrivals = []
    for transfer, span, update in zip(transfers, gathers or spans, updates, strict=True):
        due = min(needed_at[part.tensor] for part in transfer.slices)
        in_step = transfer.needed_at == "step" or (
            workload.reads == "values" and not schedule.sharded
        )
        arrivals.append(Arrival(Arrival.IN_STEP if in_step else due, span.end_seconds, update))
    thread.expect(arrivals)
    thread.finish_due(Arrival.IN_STEP)
    returned, waits_in_step = thread.now, len(thread.waits)
    thread.forward(workload.forward_seconds)

    # In the steady state this step's forward was held up just as the next one is.
    delay = max(thread.now - returned - workload.forward_seconds, 0.0)
    waits = [(begin - returned, end - returned) for begin, end in thread.waits[waits_in_step:]]
    waits += [(begin + delay, end + delay) for begin, end in thread.waits[:waits_in_step]]
    return Timeline(
        _later(spans, delay),
        returned + delay,
        _later(gathers, delay),
        _joined(waits),
        workload.forward_seconds + delay,
        backward_end + delay,
    )


def _busy_speed(transfers: Sequence[Transfer], workload: Workload, network: Network) -> float:
    sending = (workload.send_seconds_per_byte or 0.0) * workload.bytes
    busy = sending / (network.link(workload.bytes) or math.inf)
    if coding := sum(_coding_seconds(transfer, workload, network) for transfer in transfers):
        sent = sum(_link_bytes(transfer, workload, network) for transfer in transfers)
        busy += coding / (network.at_best().link(sent) or coding)
    return max(1 - busy, LEAST_SPEED)


def _sharing_evenly(transfers: Sequence[Transfer], gathers: list[Span], link: _Link) -> list[Span]:
    """These all start at once, so none has the link to itself while another lane has work."""
    carried, depths = dict.fromkeys({t.lane for t in transfers}, 0.0), {}
    for number, transfer in reversed(list(enumerate(transfers))):
        if transfer.collective == "halves":
            way = link.network.for_algorithm(transfer.algorithm)
            carried[transfer.lane] += way.link(_link_bytes(transfer, link.workload, link.network))
            depths[number] = carried[transfer.lane]
    spans = list(gathers)
    for number, depth in depths.items():
        end = spans[number].ready_seconds + sum(min(depth, all_) for all_ in carried.values())
        spans[number] = replace(spans[number], end_seconds=max(end, spans[number].end_seconds))
    return spans


def _update_and_gather(
    transfers: Sequence[Transfer], update_seconds: float, thread: TrainingThread, link: _Link
) -> list[Span]:
    """In the order that forward needs. A group that every rank updates has nothing to gather."""
    shares = _shares([transfer.bytes for transfer in transfers], update_seconds)
    for number, transfer in enumerate(transfers):
        shares[number] /= link.network.shards if transfer.collective == "reduce_scatter" else 1
    updated = [thread.work(seconds) for seconds in reversed(shares)][::-1]
    weights = [replace(t, wire=None) if t.wire in NARROW else t for t in transfers]
    return _gather(weights, "reduce_scatter", updated, link)


def _gather(
    transfers: Sequence[Transfer], kind: str, ready: list[float], link: _Link
) -> list[Span]:
    """The last of that kind first. The others get an empty span."""
    numbers = [n for n, transfer in enumerate(transfers) if transfer.collective == kind][::-1]
    sent = link.send([transfers[n] for n in numbers], [ready[n] for n in numbers])
    gathers = dict(zip(numbers, sent, strict=True))
    return [gathers.get(number) or Span(at, at, at) for number, at in enumerate(ready)]


def _packed(schedule: Schedule, workload: Workload, ready_seconds: list[float]) -> list[float]:
    ready_at = dict(zip((g.name for g in workload.gradients), ready_seconds, strict=True))
    tied = [
        g for g in workload.gradients if g.early_seconds is not None and g.name in schedule.tied
    ]
    early_at = ready_at | {
        g.name: max(g.early_seconds or 0, workload.forward_seconds) for g in tied
    }
    return [
        max((ready_at if transfer.is_rows else early_at)[part.tensor] for part in transfer.slices)
        + workload.pack_seconds_per_byte * transfer.bytes
        for transfer in schedule.transfers
    ]


def _completed_bytes(schedule: Schedule, spans: list[Span]) -> list[int]:
    """For each transfer, the size of the tensors whose last missing slice it brings."""
    by_arrival = sorted(range(len(spans)), key=lambda index: spans[index].end_seconds)
    last = {name: index for index in by_arrival for name in schedule.transfers[index].tensors}
    completed = [0] * len(spans)
    for name, size in schedule.tensor_bytes.items():
        completed[last[name]] += size
    return completed


def _shares(sizes: list[int], seconds: float) -> list[float]:
    total = sum(sizes)
    return [seconds * (size / total if total else 1 / len(sizes)) for size in sizes]


def _joined(waits: list[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
    joined: list[tuple[float, float]] = []
    for begin, end in waits:
        joined.append((joined.pop()[0] if joined and joined[-1][1] >= begin else begin, end))
    return tuple(joined)


def _later(spans: list[Span], delay: float) -> tuple[Span, ...]:
    return tuple(
        Span(s.ready_seconds + delay, s.start_seconds + delay, s.end_seconds + delay) for s in spans
    )


def _check_match(schedule: Schedule, workload: Workload) -> None:
    sent = schedule.tensor_bytes
    for gradient in workload.gradients:
        size = sent.pop(gradient.name, None)
        if size is None and gradient.bytes:
            raise ValueError(f"the schedule never sends {checks.show(gradient.name)}")
        if size is not None and size != gradient.bytes:
            raise ValueError(
                f"{checks.show(gradient.name)} has {size} bytes in the schedule and "
                f"{gradient.bytes} in the workload"
            )
    if sent:
        raise ValueError(f"the workload has no gradient {checks.show(next(iter(sent)))}")
