"""Reads a table of layers, in forward order, as a workload."""

from __future__ import annotations

from itertools import accumulate

from ascwfbp.base.checks import show
from ascwfbp.profiler.formats.columns import BYTES, SECONDS, Column
from ascwfbp.profiler.formats.decimals import read_numbers
from ascwfbp.profiler.formats.table import Row, Table
from ascwfbp.solver import Gradient, Workload

LAYER_COLUMNS = (
    Column("name", "name|(layer|tensor|param|parameter|module)(_name)?"),
    Column("bytes", "(size|(grad|gradient|param|parameter)s?(_size)?)?", BYTES),
    Column("backward_ms", "(backward|bwd)(_time)?", SECONDS),
    Column("forward_ms", "(forward|fwd)(_time)?", SECONDS, required=False),
)


def layers_workload(table: Table) -> Workload:
    """Backward runs from the last row to the first. A row with 0 bytes only takes time."""
    rows = table.rows
    columns = [column for column in rows[0].cells if column != "name"]
    numbers = read_numbers(table, columns, whole=("bytes",))
    sizes = [round(size) for size in numbers["bytes"]]
    _check_names(rows, sizes)
    needed = [0.0, *accumulate(numbers.get("forward_ms", [0.0] * len(rows)))]
    backward = 0.0
    gradients = []
    for index in reversed(range(len(rows))):
        backward += numbers["backward_ms"][index]
        if sizes[index]:
            name, ready = rows[index].cells["name"], _tidy(needed[-1] + backward)
            try:
                gradients.append(Gradient(name, sizes[index], ready, _tidy(needed[index])))
            except ValueError as error:
                raise ValueError(f"line {rows[index].line}: {error}") from None
    return Workload(tuple(gradients), _tidy(needed[-1]), _tidy(backward))


def _tidy(seconds: float) -> float:
    """A sum without the rounding of its additions."""
    return float(f"{seconds:.13g}")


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
        is_sum = abs(2 * size - total) <= total // 100  # Sizes in MB are rounded.
        if is_sum and name.casefold().rstrip(":") in ("total", "grand total", "sum"):
            raise ValueError(f"line {row.line}: {show(name)} sums the other rows: remove it")
