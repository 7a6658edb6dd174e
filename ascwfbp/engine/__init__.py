"""Watches gradients, plans, and closes rounds. It knows parameters, but no optimizer."""
