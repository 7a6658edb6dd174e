"""Reads the JSON that nccl-tests write with `-J`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ascwfbp.base import checks
from ascwfbp.profiler.formats import nccl_tests
from ascwfbp.profiler.formats.table import Row
from ascwfbp.profiler.formats.text import check_rows
from ascwfbp.profiler.formats.timings import Timings


def is_nccl_json(fields: object) -> bool:
    return isinstance(fields, dict) and {"nccl_version", "args"} <= fields.keys()


def nccl_json_runs(fields: dict[str, Any], lines: Sequence[str]) -> list[Timings] | str:
    """The out-of-place times, or else the name of the other collective that was timed."""
    command = checks.instances(fields["args"], str, "args")
    programs = re.findall(nccl_tests.PROGRAM, "".join(command[:1]))
    results = checks.instances(fields.get("results", ()), dict, "results")
    if not results:
        raise ValueError("nccl-tests' JSON with no results: run the benchmark again")
    places = [n for n, line in enumerate(lines, start=1) for _ in range(line.count('"size"'))]
    places += [len(lines)] * (len(results) - len(places))
    check_rows(len(results), places[-1])
    if other := nccl_tests.other_collective(programs, [_operation(one) for one in results]):
        return other
    rows = [_row(result, line) for result, line in zip(results, places, strict=False)]
    groups = _groups(checks.instance(fields.get("config", {}), dict, "config"))
    return nccl_tests.runs_of(rows, groups, programs)


def _operation(result: dict[str, Any]) -> dict[str, str]:
    return {name: str(result.get(name, "")).strip().lower() for name in ("redop", "root")}


def _row(result: dict[str, Any], line: int) -> Row:
    timed = result.get("out_of_place")
    if not isinstance(timed, dict) or "time" not in timed:
        raise ValueError(
            f"line {line}: the result of size {checks.show(result.get('size'))} has no "
            "out_of_place time: run the benchmark again, without -C"
        )
    names = {"seconds": "time", "algbw": "alg_bw", "busbw": "bus_bw"}
    cells = {column: str(timed.get(name, "")) for column, name in names.items()}
    return Row(line, {"bytes": str(result.get("size", "")), **cells})


def _groups(config: dict[str, Any]) -> list[int]:
    """The ranks in each group. Only the first device of a process is sure to be listed."""
    threads, gpus = (checks.whole(config.get(n, 1), n, low=1) for n in ("nthreads", "ngpus"))
    each = threads * gpus
    group_of = {
        checks.whole(device.get("rank"), "a device's rank") // each: str(device.get("group"))
        for device in checks.instances(config.get("devices", ()), dict, "devices")
    }
    return [each * processes for processes in nccl_tests.group_sizes(group_of)]
