"""Computation and collectives as one program, which a tuner splits, fuses and overlaps."""

from ascwfbp.program.language import all_gather, all_reduce, input, reduce_scatter, send, state
from ascwfbp.program.layouts import Local, ProgramError, Replicated, Sliced
from ascwfbp.program.program import Program
from ascwfbp.program.runner import Runner
from ascwfbp.program.tensor import Tensor

__all__ = [
    "Local",
    "Program",
    "ProgramError",
    "Replicated",
    "Runner",
    "Sliced",
    "Tensor",
    "all_gather",
    "all_reduce",
    "input",
    "reduce_scatter",
    "send",
    "state",
]
