"""Measures or reads workloads and networks. Importing this package does not load torch."""
