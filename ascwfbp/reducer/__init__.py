"""Runs one schedule: takes gradients as they become ready, and gives back their sums.

The reducer keeps the order. How a group travels is up to its kind, in `transfers/`.
"""

from ascwfbp.reducer.buffers import Buffers, Group, Run
from ascwfbp.reducer.entries import Entry, Summing, agree_on_layout, describe
from ascwfbp.reducer.reducer import Contents, Reducer
from ascwfbp.reducer.round import Round

__all__ = [
    "Buffers",
    "Contents",
    "Entry",
    "Group",
    "Reducer",
    "Round",
    "Run",
    "Summing",
    "agree_on_layout",
    "describe",
]
