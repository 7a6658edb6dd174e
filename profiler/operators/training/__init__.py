"""Gathers Inductor's times for random regions, and fits the estimators to them."""
