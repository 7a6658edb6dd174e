"""The tables of the experiments that look inside ascwfbp, and at the paper."""

from __future__ import annotations

from statistics import median

import pandas as pd

from experiments.harness.trials import PEERS
from experiments.tables.comparison import Comparison, speedup
from experiments.tables.markdown import Row, milliseconds, number, size, table
from experiments.tables.peers import Cells, choices, label, times
from experiments.workloads.catalog import MODELS

# Seconds of exposed communication under PAPER_PEERS, from the script that plots the paper.
PAPER_PEERS = ("ours-wfbp", "ours-mg", "ours-asc")
PAPER_EXPOSED = {
    "resnet152": (0.682, 0.436, 0.251),
    "densenet201": (0.559, 0.156, 0.095),
    "inceptionv4": (0.529, 0.320, 0.188),
    "bert-base": (0.705, 0.757, 0.619),
}


def paper_compute_seconds(cell: Comparison) -> float:
    return MODELS[cell.cell.model].compute_seconds or 0.0


def paper(cells: Cells) -> list[str]:
    exposed: list[Row] = []
    ratios: list[Row] = []
    for cell in cells:
        here = {p: milliseconds(cell.median(p) - cell.alone_seconds) for p in cell.peers}
        row = {**label(cell), "Compute": milliseconds(cell.alone_seconds)}
        exposed.append(row | {PEERS[peer].title: text for peer, text in here.items()})
        over: dict[str, object] = {
            f"{PEERS[peer].title} over {PEERS[rival].title}": speedup([cell], peer, [rival])
            for peer, rivals in (("ours-asc", PAPER_PEERS[:2]), ("ours", PAPER_PEERS))
            for rival in rivals
        }
        ratios.append(label(cell) | over)
        if theirs := PAPER_EXPOSED.get(cell.cell.model):
            compute = paper_compute_seconds(cell)
            source = {"Model": f"*{cell.title}, the paper*", "Link": "10 Gb/s", "Ranks": 32}
            figures = zip(PAPER_PEERS, theirs, strict=True)
            row = {**source, "Compute": milliseconds(compute)}
            exposed.append(row | {PEERS[peer].title: milliseconds(s) for peer, s in figures})
            gains = [
                f"{(compute + seconds) / (compute + theirs[2]):.2f}x" for seconds in theirs[:2]
            ]
            ratios.append(source | dict(zip(over, gains, strict=False)))
    return [
        times(cells),
        f"Milliseconds of compute (with the update) and exposed communication:\n\n{table(exposed)}",
        f"Speed-ups:\n\n{table(ratios)}",
        choices(cells),
    ]


def networks(cells: Cells) -> list[str]:
    pairs = [("ours-asc", "ours-mg"), ("ours", "ours-mg"), ("ours", "best-ddp")]
    rows = [
        label(cell)
        | {f"{PEERS[a].title} over {PEERS[b].title}": speedup([cell], a, [b]) for a, b in pairs}
        for cell in cells
    ]
    return [times(cells), f"Speed-ups:\n\n{table(rows)}", choices(cells)]


def ablations(cells: Cells) -> list[str]:
    def gains(some: Cells) -> Row:
        others = [peer for peer in some[0].peers if peer != "ours"]
        return {f"Over {PEERS[peer].title}": speedup(some, "ours", [peer]) for peer in others}

    rows = [{**label(cell), **gains([cell])} for cell in cells]
    rows += [{"Model": "**Geometric mean**", **gains(cells)}] * (len(cells) > 1)
    return [times(cells), f"Speed-up of ascwfbp:\n\n{table(rows)}", choices(cells)]


def scaling(cells: Cells) -> list[str]:
    return [times(cells)]


def memory(cells: Cells) -> list[str]:
    rows = [
        {
            **label(cell),
            "Peer": "Plain optimizer" if peer == "alone" else PEERS[peer].title,
            "Largest rank's state, MB": f"{cell.median(peer, 'state_bytes') / 1e6:.1f}",
            "Share": number(cell.median(peer, "state_bytes") / plain, "{:.3f}") if plain else "",
        }
        for cell in cells
        for plain in [cell.median("alone", "state_bytes")]
        for peer in cell.peers
    ]
    return [table(rows)]


def added_cpu_seconds(cell: Comparison, peer: str) -> list[float]:
    """In each round, a rank's processor time per step beyond that of no communication."""
    pairs = zip(cell.values(peer, "cpu_seconds"), cell.values("alone", "cpu_seconds"), strict=False)
    return [with_peer - alone for with_peer, alone in pairs]


def tensors(cells: Cells) -> list[str]:
    rows = []
    for cell in cells:
        row = {
            **label(cell),
            "Alone, ms": milliseconds(*cell.values("alone", "cpu_seconds"), digits=1),
        }
        count = len(cell.workload.gradients)
        for peer in cell.peers:
            if peer != "alone" and (added := added_cpu_seconds(cell, peer)):
                row[f"{PEERS[peer].title} adds, ms"] = milliseconds(*added, digits=1)
                row[f"{PEERS[peer].title}, µs a tensor"] = f"{median(added) / count * 1e6:.1f}"
        rows.append(row | {"Tuning, s": number(cell.tuning_seconds("ours"), "{:.1f}")})
    return [f"A rank's processor time in each step:\n\n{table(rows)}"]


def contention(rows: pd.DataFrame) -> list[str]:
    lines = []
    for (link, ranks, count), own in rows.groupby(["link", "ranks", "bytes"]):
        line = {"Link": link, "Ranks": ranks, "Size": size(count)}
        for at_once, point in own.groupby("at_once"):
            line[f"{at_once} at once"] = milliseconds(*point["seconds"].dropna(), digits=1)
            line[f"{at_once}, model"] = milliseconds(point["model_seconds"].median(), digits=1)
        lines.append(line)
    return [f"Milliseconds until all have ended:\n\n{table(lines)}"]
