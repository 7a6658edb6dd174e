"""Watches gradients, plans, and closes rounds. It knows parameters, but no optimizer.

`engine.py` is the way in, and `extension.py` is how the layers above take part. During backward a
gradient goes from `arrivals.py` through `sender.py` to the reducer. `voting/` ends the round.
"""

from ascwfbp.engine.config import Config
from ascwfbp.engine.engine import Engine
from ascwfbp.engine.extension import Extension
from ascwfbp.engine.voting import Intent

__all__ = ["Config", "Engine", "Extension", "Intent"]
