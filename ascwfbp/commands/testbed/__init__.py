"""`ascwfbp testbed`: rate-limited hosts on one machine."""
