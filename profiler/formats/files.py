"""Recognises a file by its content, and hands it to its reader."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ascwfbp.base import checks
from ascwfbp.profiler.formats import mpi_benchmarks, nccl_tests, text
from ascwfbp.profiler.formats.columns import HEADER_LINES, find_header
from ascwfbp.profiler.formats.layers import LAYER_COLUMNS, layers_workload
from ascwfbp.profiler.formats.logs import Block, find_blocks
from ascwfbp.profiler.formats.nccl_json import is_nccl_json, nccl_json_runs
from ascwfbp.profiler.formats.pipedream import is_pipedream, pipedream_workload
from ascwfbp.profiler.formats.table import read_table
from ascwfbp.profiler.formats.timings import SATURATED, TIMING_COLUMNS, Timings, table_runs
from ascwfbp.solver import Network, Schedule, Workload, document

Path = str | os.PathLike[str]

_HEADERS = {
    "nccl": nccl_tests.HEADER,
    "osu": mpi_benchmarks.OSU_HEADER,
    "imb": mpi_benchmarks.IMB_HEADER,
}
_DOCUMENTS: dict[str, type[Workload | Network | Schedule]] = {
    "workload": Workload,
    "network": Network,
    "schedule": Schedule,
}
_KIND = re.compile(rf'"kind"\s*:\s*"({"|".join(_DOCUMENTS)})"')
_LISTED_RUNS = 12
_BENCHMARKS = "all_reduce_perf, osu_allreduce or IMB-MPI1 Allreduce"


@dataclass(frozen=True)
class Contents:
    format: str
    value: Workload | Network | Schedule | Timings

    @property
    def kind(self) -> str:
        return Network.KIND if isinstance(self.value, Timings) else self.value.KIND


def read_layers(path: Path) -> Workload:
    """The workload in a table of layers, a PipeDream graph or a saved `Workload`."""
    value = read_file(path, kind=Workload.KIND).value
    assert isinstance(value, Workload)
    return value


def read_network(path: Path, run: int | None = None, contention: float = SATURATED) -> Network:
    """The network in a benchmark's output, a table of sizes and times or a saved `Network`.

    `run` picks one of several runs, from 1. A saved `Network` has its own contention.
    """
    value = read_file(path, run, Network.KIND).value
    assert isinstance(value, Network | Timings)
    with naming(path):
        return value if isinstance(value, Network) else value.network(contention)


def read_file(path: Path, run: int | None = None, kind: str | None = None) -> Contents:
    """What a file holds, which must be of `kind` if that is given."""
    with naming(path):
        found = _recognise(text.read_text(path), kind)
        if kind not in (None, found[0].kind):
            raise ValueError(f"this holds a {found[0].kind} ({found[0].format}), not a {kind}")
        if run is None and len(found) > 1:
            raise ValueError(f"{len(found)} runs: choose one with --run N{_list_runs(found)}")
        if run is not None and not 1 <= run <= len(found):
            held = "only one run" if len(found) == 1 else f"runs 1 to {len(found)}"
            raise ValueError(f"there is no run {run}: the file holds {held}")
        chosen = found[(run or 1) - 1]
        if kind and isinstance(chosen.value, Network | Timings) and chosen.value.ranks == 1:
            raise ValueError(
                "these times are of 1 rank, which sends nothing over a network: measure on 2 or "
                "more, as with `mpirun -np 2 all_reduce_perf -g 1`, built with MPI=1"
            )
        return chosen


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{checks.escaped(os.fspath(path))}: {error}") from None


def _recognise(content: str, kind: str | None) -> list[Contents]:
    saved = _KIND.search(content)
    if saved and text.is_json(content):
        return [Contents("JSON", _DOCUMENTS[saved[1]].from_json(content))]
    lines = text.split_lines(content)
    if is_pipedream(lines):
        return [Contents("PipeDream", pipedream_workload(lines))]
    # Most tables have no `#`, and are spared a pass over their lines.
    if "#" in content and (blocks := find_blocks(lines, _HEADERS)):
        return [Contents(run.format, run) for run in _log_runs(blocks)]
    if saved or ('"nccl_version"' in content and not text.is_json(content)):
        line = content.count("\n", 0, max(content.find("{"), 0)) + 1
        raise ValueError(f"line {line}: JSON has to start the file: remove the text before it")
    if text.is_json(content):
        return [Contents(run.format, run) for run in _json_runs(content, lines)]
    layouts = [LAYER_COLUMNS, TIMING_COLUMNS]
    header = find_header(lines, layouts[::-1] if kind == Network.KIND else layouts)
    if header is None:
        raise ValueError(
            f"no header name,bytes,backward_ms or bytes,seconds in the first {HEADER_LINES} lines, "
            "and no table of nccl-tests, OSU or Intel MPI Benchmarks, PipeDream graph or JSON"
        )
    if header.columns is LAYER_COLUMNS:
        return [Contents("CSV", layers_workload(read_table(lines, header)))]
    if kind == Workload.KIND:
        raise ValueError(
            f"line {header.line}: these are sizes and times, as for a network: layers need the "
            "columns name, bytes and backward_ms"
        )
    return [Contents(run.format, run) for run in table_runs(read_table(lines, header))]


def _json_runs(content: str, lines: Sequence[str]) -> list[Timings]:
    try:
        fields = document.parse(content)
    except json.JSONDecodeError as error:
        cause = f"the JSON is truncated or invalid ({error.msg})"
        raise ValueError(f"line {error.lineno}: {cause}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not is_nccl_json(fields):
        raise ValueError(
            'JSON, but its "kind" is not "workload", "network" or "schedule", and it is not from '
            "nccl-tests' -J"
        )
    found = nccl_json_runs(fields, lines)
    if isinstance(found, str):
        raise ValueError(f"not an all-reduce but {found}: run {_BENCHMARKS}")
    return found


def _log_runs(blocks: Sequence[Block]) -> list[Timings]:
    runs: list[Timings] = []
    others: list[str] = []
    title = None
    for block in blocks:
        if block.tool == "osu":  # One title can stand above a table for each data type.
            title = mpi_benchmarks.osu_title(block) or title
            found = mpi_benchmarks.osu_runs(block, title)
        elif block.tool == "imb":
            found = mpi_benchmarks.imb_runs(block)
        else:
            found = nccl_tests.nccl_runs(block)
        if isinstance(found, str):
            others.append(f"line {block.header.number}: not an all-reduce but {found}")
        else:
            runs += found
    if not runs:
        raise ValueError(f"{others[0]}: run {_BENCHMARKS}")
    return runs


def _list_runs(found: Sequence[Contents]) -> str:
    listed = ""
    for number, run in enumerate((contents.value for contents in found[:_LISTED_RUNS]), start=1):
        assert isinstance(run, Timings)
        size, seconds = max(run.points)
        ranks = f"{run.ranks} ranks, " if run.ranks else ""
        listed += f"\n  --run {number}: line {run.line}, {ranks}{size} B in {seconds * 1e3:.4g} ms"
    return listed + ("\n  ..." if found[_LISTED_RUNS:] else "")
