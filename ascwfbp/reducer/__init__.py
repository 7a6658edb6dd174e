"""The runtime's second layer: takes gradients as they become ready, and runs a schedule."""

from ascwfbp.reducer.buffers import Buffers, Run, lanes_needed
from ascwfbp.reducer.entries import Entry, Wire, agree_on_layout, describe
from ascwfbp.reducer.reducer import Contents, Reducer
from ascwfbp.reducer.round import Round

__all__ = [
    "Buffers",
    "Contents",
    "Entry",
    "Reducer",
    "Round",
    "Run",
    "Wire",
    "agree_on_layout",
    "describe",
    "lanes_needed",
]
