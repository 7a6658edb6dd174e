"""The benchmark's records as Markdown tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median

from experiments.trials import PEERS, Record
from experiments.workloads import RATE, WORKLOADS

Times = dict[str, dict[str, list[float]]]  # Seconds per step, by model, peer and round.
RIVALS = {
    "Over stock Horovod": ("horovod-gloo", "horovod-mpi"),
    "Over the best DDP": ("best-ddp", "ddp"),
}


def render(records: Iterable[Record]) -> str:
    timed = [record for record in records if record.round > 0]
    times: Times = {}
    for record in timed:
        by_peer = times.setdefault(record.trial.model, {})
        by_peer.setdefault(record.trial.peer, []).append(record.outcome.step_seconds)
    peers = [peer for peer in PEERS if any(record.trial.peer == peer for record in timed)]
    heading = (
        f"CPU replay on {RATE} links, without GPUs or NCCL; a row marked (real) is real CPU "
        f"training.\nMilliseconds per step: the median (least-most) of "
        f"{max(record.round for record in timed)} round(s) of {timed[0].trial.steps} step(s)."
    )
    rows = [
        [WORKLOADS[model].title, *(_spread(by_peer[peer]) for peer in peers)]
        for model, by_peer in times.items()
    ]
    parts = [heading, _table(["Model", *(PEERS[peer].title for peer in peers)], rows)]
    if "ours" in peers:
        parts += _speedups(times, peers)
    if "ours" in peers or "best-ddp" in peers:
        parts.append(_choices(timed, list(times)))
    return "\n\n".join(parts)


def speedup(times: Times, models: Sequence[str], rivals: Sequence[str]) -> str:
    """Ours over each model's fastest rival, as a geometric mean. Overlapping ranges are a tie."""
    ours = [times[model]["ours"] for model in models]
    theirs = [min((times[model][peer] for peer in rivals), key=median) for model in models]
    ratio = geometric_mean(map(median, theirs)) / geometric_mean(map(median, ours))
    our_rounds, their_rounds = (
        [geometric_mean(one_round) for one_round in zip(*side, strict=True)]
        for side in (ours, theirs)
    )
    if len(our_rounds) == 1:
        return f"{ratio:.2f}x (one round)"
    tie = min(our_rounds) <= max(their_rounds) and min(their_rounds) <= max(our_rounds)
    return f"{ratio:.2f}x" + (" (tie)" if tie else "")


def _speedups(times: Times, peers: Sequence[str]) -> list[str]:
    columns = {title: [peer for peer in group if peer in peers] for title, group in RIVALS.items()}
    columns = {title: group for title, group in columns.items() if group}
    if not columns:
        return []
    groups = {WORKLOADS[model].title: [model] for model in times}
    replays = [model for model in times if WORKLOADS[model].replayed]
    if len(replays) > 1:
        groups["**Geometric mean, replays**"] = replays
    if 0 < len(replays) < len(times):
        groups["**Geometric mean, with the real job**"] = list(times)
    rows = [
        [title, *(speedup(times, models, rivals) for rivals in columns.values())]
        for title, models in groups.items()
    ]
    return [_table(["Speed-up of ascwfbp", *columns], rows)]


def _choices(records: Sequence[Record], models: Sequence[str]) -> str:
    rows = []
    for model in models:
        own = [record for record in records if record.trial.model == model]
        ddp = [record.trial for record in own if record.trial.peer == "best-ddp"]
        plans = [record.outcome for record in own if record.trial.peer == "ours"]
        copying = ", batched copy" if ddp and ddp[0].batched_copy else ""
        rows.append(
            [
                WORKLOADS[model].title,
                f"{ddp[0].bucket_mib:g} MiB{copying}" if ddp else "",
                _span([plan.transfers for plan in plans if plan.transfers]),
                _span([plan.lanes for plan in plans if plan.lanes]),
                _spread([plan.predicted_seconds for plan in plans if plan.predicted_seconds]),
            ]
        )
    return _table(["Model", "Best DDP's bucket", "Our transfers", "Our lanes", "Predicted"], rows)


def _spread(seconds: Sequence[float]) -> str:
    if not seconds:
        return ""
    return f"{median(seconds) * 1e3:.0f} ({min(seconds) * 1e3:.0f}-{max(seconds) * 1e3:.0f})"


def _span(counts: Sequence[int]) -> str:
    return "-".join(map(str, sorted({min(counts), max(counts)}))) if counts else ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
