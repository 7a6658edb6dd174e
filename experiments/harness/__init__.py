"""How any suite measures: it starts ranks, takes interleaved rounds and saves the figures."""
