"""Readers for files that describe a workload. None of them imports torch."""

from ascwfbp.profiler.formats.layers import read_layers

__all__ = ["read_layers"]
