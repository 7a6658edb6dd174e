"""The runtime's second layer: takes gradients as they become ready, and runs a schedule."""

from ascwfbp.reducer.flags import Signal
from ascwfbp.reducer.layout import Entry, Wire, agree_on_layout, describe
from ascwfbp.reducer.reducer import Reducer

__all__ = ["Entry", "Reducer", "Signal", "Wire", "agree_on_layout", "describe"]
