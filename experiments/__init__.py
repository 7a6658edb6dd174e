"""Benchmarks of ascwfbp against its peers. Not installed."""
