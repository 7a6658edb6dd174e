"""Reads a table of layers, in forward order, as a workload."""

from __future__ import annotations

import os
from itertools import accumulate

from ascwfbp.profiler.formats.decimals import read_numbers
from ascwfbp.profiler.formats.table import Row, Table, read_table
from ascwfbp.solver import Gradient, Workload
from ascwfbp.solver.checks import show


def read_layers(path: str | os.PathLike[str]) -> Workload:
    """Read the columns `name`, `bytes`, `backward_ms` and optionally `forward_ms`.

    Backward runs from the last row to the first. A row with 0 bytes takes time but has no gradient.
    """
    try:
        return _workload(read_table(path, ("name", "bytes", "backward_ms"), ("forward_ms",)))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _workload(table: Table) -> Workload:
    rows = table.rows
    columns = [column for column in rows[0].cells if column != "name"]
    numbers = read_numbers(table, columns, whole=("bytes",))
    sizes = [int(size) for size in numbers["bytes"]]
    _check_names(rows, sizes)
    needed_ms = [0.0, *accumulate(numbers.get("forward_ms", [0.0] * len(rows)))]
    forward = needed_ms[-1] / 1000
    backward_ms = 0.0
    gradients = []
    for index in reversed(range(len(rows))):
        backward_ms += numbers["backward_ms"][index]
        if sizes[index]:
            name, ready = rows[index].cells["name"], forward + backward_ms / 1000
            gradients.append(Gradient(name, sizes[index], ready, needed_ms[index] / 1000))
    return Workload(tuple(gradients), forward, backward_ms / 1000)


def _check_names(rows: list[Row], sizes: list[int]) -> None:
    lines: dict[str, int] = {}
    total = sum(sizes)
    for row, size in zip(rows, sizes, strict=True):
        name = row.cells["name"]
        if not size:
            continue
        if not name:
            raise ValueError(f"line {row.line}: a layer with bytes needs a name")
        if lines.setdefault(name, row.line) != row.line:
            raise ValueError(f"line {row.line}: {show(name)} is already on line {lines[name]}")
        if name.casefold().rstrip(":") in ("total", "grand total", "sum") and 2 * size == total:
            raise ValueError(f"line {row.line}: {show(name)} sums the other rows: remove it")
