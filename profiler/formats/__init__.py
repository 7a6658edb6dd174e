"""Readers for files that describe a workload or a network. None of them imports torch."""

from ascwfbp.profiler.formats.files import read_layers, read_network

__all__ = ["read_layers", "read_network"]
