"""The tables that set ascwfbp against its peers and its bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from experiments.harness.trials import FRAMEWORKS, PEERS
from experiments.tables.comparison import RIVALS, Comparison, speedup
from experiments.tables.markdown import Row, milliseconds, number, span, table
from experiments.workloads.catalog import HEADLINE_MODELS, LANGUAGE_MODELS

Cells = Sequence[Comparison]
PLANNED = ("ours", "ours-shard", "ours-overlap", "ours-both")
PLANNED_NARROW = tuple(
    name for name, peer in PEERS.items() if peer.overlap and peer.wire != "exact"
)


def label(cell: Comparison) -> dict[str, object]:
    return {"Model": cell.title, "Link": cell.link, "Ranks": cell.cell.ranks}


def times(cells: Cells) -> str:
    rows = [
        {
            **label(cell),
            "Compute": milliseconds(cell.workload.compute_seconds),
            "Update": milliseconds(cell.workload.update_seconds),
            "Wire": milliseconds(cell.wire_seconds),
            **{PEERS[peer].title: milliseconds(*cell.values(peer)) for peer in cell.peers},
            "Same-step bound": milliseconds(cell.bound("ours")),
            "Overlap bound": any(PEERS[peer].overlap for peer in cell.peers)
            and milliseconds(cell.bound("ours-overlap")),
        }
        for cell in cells
    ]
    return f"Milliseconds per step:\n\n{table(rows)}"


def speedups(cells: Cells, peer: str) -> str:
    """How one of our modes fares, cell by cell and in geometric means."""
    cells = [cell for cell in cells if cell.values(peer)]
    rivals = dict(RIVALS)
    if not any(cell.values("best-horovod") for cell in cells):
        del rivals["the best Horovod"]
    if peer != "ours":
        rivals["our same-step plan"] = ("ours",)

    def ratios(some: Cells) -> Row:
        return {f"Over {name}": speedup(some, peer, group) for name, group in rivals.items()} | {
            "Step / bound": f"{geometric_mean(c.median(peer) / c.bound(peer) for c in some):.3f}"
        }

    rows: list[Row] = []
    for cell in cells:
        forecast = cell.median(peer, "predicted_seconds") / cell.median(peer)
        wins = cell.values(peer, "favourite_won") if "favourite_won" in cell.rows else []
        own = {
            "Forecast / step": number(forecast, "{:.3f}"),
            "Favourite won": "/".join(sorted({"yes" if won else "no" for won in wins})),
            "Tuning, s": number(cell.tuning_seconds(peer), "{:.1f}"),
        }
        rows.append({**label(cell), **ratios([cell]), **own})
    rows += [{**title, **ratios(some)} for title, some in _means(cells)]
    return f"Speed-up of {PEERS[peer].title}:\n\n{table(rows)}" if rows else ""


def _means(cells: Cells) -> Iterator[tuple[Row, Cells]]:
    for link in dict.fromkeys(cell.cell.link for cell in cells):
        same = [cell for cell in cells if cell.cell.link == link]
        replays = [cell for cell in same if cell.settings.replays(cell.cell.model)]
        real = [cell for cell in same if not cell.settings.replays(cell.cell.model)]
        groups = {"replays": replays, "real jobs": real, "all": same if replays and real else []}
        if headline := [cell for cell in same if cell.cell.model in HEADLINE_MODELS]:
            language = [cell for cell in same if cell.cell.model in LANGUAGE_MODELS]
            groups = {f"{len(headline)} models": headline, "language models": language}
        shown = same[0].link if len({cell.link for cell in same}) == 1 else link
        for name, some in groups.items():
            if len(some) > 1:
                yield {"Model": f"**Geometric mean, {name}**", "Link": shown}, some


def choices(cells: Cells) -> str:
    rows = []
    for cell in cells:
        row = label(cell)
        for peer in cell.peers:
            last = cell.rows[cell.rows["peer"] == peer].iloc[-1]
            title = PEERS[peer].title
            if peer.startswith("best-ddp"):
                row[title] = f"{last.bucket_mib:g} MiB" + ", batched copy" * bool(last.batched_copy)
                if (count := last.get("connections", 1)) > 1:
                    row[title] = f"{row[title]}, {count:g} connections"
            elif peer == "best-horovod":
                row[title] = f"{last.bucket_mib:g} MiB, {last.cycle_ms:g} ms"
            elif PEERS[peer].library == "ascwfbp":
                transfers, lanes = (span(cell.values(peer, n)) for n in ("transfers", "lanes"))
                again = ", planned again" * any(cell.values(peer, "tuning"))
                coded = f" ({last.formats})" if isinstance(last.get("formats"), str) else ""
                row[title] = f"{transfers} on {lanes}{coded}{again}"
        rows += [row] * (row != label(cell))
    return f"The sweeps' winners, and our transfers on so many lanes:\n\n{table(rows)}" * bool(rows)


def doors(cells: Cells) -> list[str]:
    pairs = [("ours-wrapper", "best-ddp"), ("ours-trainer", "trainer")]
    pairs += [(f"ours-{name}", f"best-{name}") for name in FRAMEWORKS]

    def ratios(some: Cells) -> Row:
        return {
            f"{PEERS[ours].title} over {PEERS[rival].title}": speedup(some, ours, [rival])
            for ours, rival in pairs
        }

    rows = [{**label(cell), **ratios([cell])} for cell in cells]
    rows += [{**title, **ratios(some)} for title, some in _means(cells)]
    return [times(cells), f"Speed-ups:\n\n{table(rows)}", choices(cells)]


def against_peers(cells: Cells) -> list[str]:
    ours = (speedups(cells, peer) for peer in (*PLANNED, *PLANNED_NARROW))
    return [times(cells), *ours, choices(cells)]
