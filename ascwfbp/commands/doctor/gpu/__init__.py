"""`ascwfbp doctor --gpu`. `command.py` starts pairs of `rank.py`, which run the other modules."""
