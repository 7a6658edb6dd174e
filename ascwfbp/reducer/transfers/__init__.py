"""The kinds of transfer, by the names that a schedule gives them. Each has a file."""

from ascwfbp.reducer.buffers import Group
from ascwfbp.reducer.transfers.all_reduce import AllReduce
from ascwfbp.reducer.transfers.reduce_scatter import ReduceScatter
from ascwfbp.reducer.transfers.rows import Rows
from ascwfbp.reducer.transfers.sparse_rows import SparseRows
from ascwfbp.reducer.transfers.tied_rows import TiedRows
from ascwfbp.reducer.transfers.transfer import Transfer

KINDS: dict[str, type[Transfer]] = {
    "all_reduce": AllReduce,
    "reduce_scatter": ReduceScatter,
    "halves": ReduceScatter,
    "rows": Rows,
    "tied_rows": TiedRows,
}

__all__ = ["SparseRows", "Transfer", "kind_of"]


def kind_of(group: Group) -> type[Transfer]:
    return SparseRows if group.is_sparse else KINDS[group.collective]
