"""The kinds of transfer, by the names that a schedule gives them. Each has a file."""

from ascwfbp.reducer.transfers.all_reduce import AllReduce
from ascwfbp.reducer.transfers.reduce_scatter import ReduceScatter
from ascwfbp.reducer.transfers.rows import Rows
from ascwfbp.reducer.transfers.transfer import Transfer

KINDS: dict[str, type[Transfer]] = {
    "all_reduce": AllReduce,
    "reduce_scatter": ReduceScatter,
    "rows": Rows,
}

__all__ = ["KINDS", "Rows", "Transfer"]
