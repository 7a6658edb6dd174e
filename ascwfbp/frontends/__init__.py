"""The doors: what a script calls, each a thin adapter over the engine."""
