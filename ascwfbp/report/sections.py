"""What a report says. The text and the page lay out the same sections."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from ascwfbp.base.text import count_text, size_text
from ascwfbp.profiler.observation import Observation
from ascwfbp.report.advice import LEAST_GAIN, Advice
from ascwfbp.report.diagnosis import Diagnosis
from ascwfbp.report.what_if import Job
from ascwfbp.report.words import gradients, milliseconds, plain, rank_name
from ascwfbp.solver import Workload
from ascwfbp.solver.wire import saved_bytes, sent_bytes

SHOWN_RANKS, SHOWN_TABLES = 8, 6
MODEL_TOLERANCE = 0.25
FEW_GRADIENTS, AT_ONCE = 8, 0.85


@dataclass(frozen=True)
class Section:
    """Sentences, then a table. `columns` has a "<" or ">" for the alignment of each."""

    title: str
    sentences: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...] = ()
    columns: str = ""


def verdict(observation: Observation, found: Diagnosis) -> Section:
    step, ranks = milliseconds(found.step_seconds), len(observation.hosts)
    slowest = rank_name(observation, found.slowest_rank)
    sent = sent_bytes(observation.schedule, observation.workload)
    title, reason = {
        "link": (
            "The link is the bottleneck",
            f"Of each {step} step, {milliseconds(found.exposed_seconds)} is spent waiting for "
            f"{size_text(sent)} of gradients to cross {plain(observation.interface)}.",
        ),
        "rank": (
            f"A slow rank holds up the job: {slowest}",
            f"It computes {found.slowness:.2f} times as long as a typical rank, which keeps the "
            f"others waiting for {milliseconds(found.lag_seconds)} of each {step} step.",
        ),
        "compute": (
            "The job is compute-bound",
            f"Of each {step} step, {milliseconds(found.compute_seconds)} is the script's own "
            "work: loading data, forward, backward and the update.",
        ),
        "unknown": (
            "The job waits for longer than its profile explains",
            f"Of each {step} step, {milliseconds(found.unexplained_seconds)} is a wait that the "
            "first steps did not show. A rank or the link has slowed since, or cores are short.",
        ),
    }[found.cause]
    if (rounds := observation.rounds_per_step) > 1:
        reason += (
            f" The gradients travel {rounds} times for each optimizer.step(), and a step here is "
            "one such round. Clip or read them only after the last pass, if you can."
        )
    if ranks == 1 or not found.compute_seconds:
        return Section(title, (reason,))
    worth = ranks * found.compute_seconds / found.step_seconds
    scaling = f"These {ranks} ranks do the work of {worth:.1f} that never wait"
    return Section(
        title, (reason, scaling + (", so one alone would be faster." * (worth < 1) or "."))
    )


def details(
    observation: Observation, job: Job, found: Diagnosis, advice: tuple[Advice, ...]
) -> list[Section]:
    return [
        _advice(advice),
        _step(found),
        _network(observation),
        _ranks(observation, found),
        _plan(observation, job),
        *([_formats(job)] if job.schedule.formats else []),
        _tuner(observation),
    ]


def parts(found: Diagnosis) -> list[tuple[str, str, float]]:
    """The kind, name and seconds of each part of the measured step."""
    always = [
        ("compute", "Compute, on a typical rank", found.compute_seconds),
        ("lag", "Waiting for the slowest rank", found.lag_seconds),
        ("exposed", "Exposed communication", found.exposed_seconds),
    ]
    rest = ("unexplained", "Other waiting", found.unexplained_seconds)
    return [*always, rest] if found.unexplained_seconds else always


def _advice(advice: tuple[Advice, ...]) -> Section:
    title = "What would help (simulated)"
    if not advice:
        nothing = f"No change to the link, the batch or the options gains {LEAST_GAIN - 1:.0%}."
        return Section(title, (nothing,))
    rows = [("Gain", "Change"), *((f"{item.gain:.2f}x", item.text) for item in advice)]
    return Section(
        title, ("Gains are in samples per second, for each change alone.",), (*rows,), "><"
    )


def _step(found: Diagnosis) -> Section:
    rows = [("Part", "Time", "Share")]
    for _, name, seconds in parts(found):
        rows.append((name, milliseconds(seconds), f"{seconds / (found.step_seconds or 1):.0%}"))
    hidden = f"Compute hides another {milliseconds(found.hidden_seconds)} of communication"
    return Section("The step (measured)", (f"{hidden} (simulated).",), (*rows,), "<>>")


def _network(observation: Observation) -> Section:
    network, ranks = observation.network, len(observation.hosts)
    sentences = [
        f"{count_text(ranks, 'rank')} on {count_text(len(set(observation.hosts)), 'host')}, over "
        f"{plain(observation.transport)} on {plain(observation.interface)}.",
        f"Latency: a small all-reduce takes {milliseconds(network.alone.seconds[0])}.",
    ]
    if network.link.seconds[-1]:
        rate = network.link.bytes_per_second
        wire = rate * 8 * 2 * (ranks - 1) / ranks
        sentences.append(
            f"Bandwidth: large ones move {rate / 1e6:.1f} MB/s of gradients, for which a ring "
            f"has each rank send {wire / 1e9:.2f} Gbit/s."
        )
    if (way := network.by_hosts) is not None and way.link.seconds[-1]:
        sentences.append(
            f"By hosts: reduced inside each host first, large ones move "
            f"{way.link.bytes_per_second / 1e6:.1f} MB/s and a small one takes "
            f"{milliseconds(way.alone.seconds[0])}."
        )
    return Section("The network (measured)", (*sentences,))


def _ranks(observation: Observation, found: Diagnosis) -> Section:
    computes = observation.rank_compute_seconds
    typical = statistics.median_low(computes) or 1
    rows = [("Rank", "Host", "Compute", "Over typical")]
    for rank in sorted(range(len(computes)), key=lambda rank: -computes[rank])[:SHOWN_RANKS]:
        host, seconds = plain(observation.hosts[rank]), computes[rank]
        rows.append((str(rank), host, milliseconds(seconds), f"{seconds / typical:.2f}x"))
    sentence = f"The slowest in the profile was {rank_name(observation, found.slowest_rank)}."
    if len(computes) > SHOWN_RANKS:
        sentence += f" These are the {SHOWN_RANKS} slowest of {len(computes)}."
    return Section("The ranks (measured)", (sentence,), (*rows,), "><>>")


def _plan(observation: Observation, job: Job) -> Section:
    simulated, measured = job.timeline.step_seconds, observation.step_seconds
    predicted = simulated + observation.jitter_seconds

    def row(name: str, layout: str, seconds: float) -> tuple[str, ...]:
        return name, layout, milliseconds(seconds), f"{seconds / (simulated or 1):.2f}x"

    rows = [
        ("Schedule", "Shape", "Step", "Over the plan"),
        row(f"In force: {plain(job.schedule.strategy)}", job.schedule.outline, simulated),
        *(row(name, s.outline, s.step_seconds or 0) for name, s in job.baselines.items()),
        row("Lower bound", "", job.bound_seconds),
    ]
    sentences = [
        f"For {gradients(job.workload)}, "
        f"the predicted step is {milliseconds(predicted)} and the "
        f"measured one {milliseconds(measured)}."
    ]
    if jitter := observation.jitter_seconds:
        sentences.append(
            f"The table leaves out {milliseconds(jitter)} of jitter and processor time."
        )
    tables = sorted((t for t in job.schedule.transfers if t.is_rows), key=lambda t: -t.bytes)
    for table in tables[:SHOWN_TABLES]:
        how = "as rows" if table.collective == "rows" else "early from its head, and then as rows"
        sizes = f"{size_text(table.sent_bytes or 0)} from each rank, of {size_text(table.bytes)}"
        sentences.append(f"{plain(table.tensors[0])} travels {how}: {sizes}.")
    if observation.reader:
        sentences.append(
            f"overlap= cannot help this script: {plain(observation.reader)} needs the whole mean "
            "gradient before each update."
        )
    if _come_at_once(job.workload):
        sentences.append(
            "The gradients appear almost at once, so little can travel beside backward. If the "
            "model is compiled as one graph, pass overlap=model and leave fullgraph out."
        )
    if abs(measured - predicted) > MODEL_TOLERANCE * measured:
        sentences.append("They are far apart, so take the simulated figures as rough.")
    return Section("The plan (simulated)", (*sentences,), (*rows,), "<<>>")


def _formats(job: Job) -> Section:
    rows = [("Format", "Groups", "Gradients", "Sent as", "Coding", "Error")]
    for wire, count in job.schedule.formats.items():
        cost = job.workload.codec(wire)
        groups = [transfer for transfer in job.schedule.transfers if transfer.wire == wire]
        size = sum(group.bytes for group in groups)
        sent = size - sum(saved_bytes(group, job.workload) for group in groups)
        coding = milliseconds(size * cost.seconds_per_byte)
        rows.append(
            (wire, str(count), size_text(size), size_text(sent), coding, f"{cost.error:.2%}")
        )
    saved = job.schedule.sent_bytes - sent_bytes(job.schedule, job.workload)
    sentences = [f"Coding saves {size_text(saved)} of {size_text(job.schedule.sent_bytes)}."]
    if job.schedule.formats.keys() - {"lossless"}:
        sentences.append(
            "The error is that of one rounding, as a share of the norm. It has a mean of zero, "
            "and a value is rounded at most twice."
        )
    return Section("The wire (measured on a sample)", (*sentences,), (*rows,), "<>>>>>")


def _come_at_once(workload: Workload) -> bool:
    ready = [gradient.ready_seconds for gradient in workload.gradients]
    return len(ready) > FEW_GRADIENTS and ready[0] > AT_ONCE * ready[-1]


def _tuner(observation: Observation) -> Section:
    state = "has finished" if observation.settled else "is still running"
    sentence = f"After {count_text(observation.step, 'step')}, tuning {state}."
    if not observation.trials:
        return Section("The tuner (measured)", (f"{sentence} It has timed no candidates.",))
    rows = [("Candidate", "Shape", "Step", "")]
    for schedule, seconds in observation.trials:
        chosen = observation.settled and schedule.transfers == observation.schedule.transfers
        name = plain(schedule.strategy)
        rows.append((name, schedule.outline, milliseconds(seconds), "chosen" * chosen))
    return Section("The tuner (measured)", (sentence,), (*rows,), "<<><")
