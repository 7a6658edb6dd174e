"""Benchmarks of ascwfbp against its peers. Not installed.

The modules here are commands. Imports point one way: commands, tables, suites, harness, workloads.
"""
