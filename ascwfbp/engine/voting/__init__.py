"""The ranks' agreement on when a round ends, who gets its sums, and that they are still alike."""

from ascwfbp.engine.voting.ballots import Intent
from ascwfbp.engine.voting.local_edits import NEEDS_REDUCED
from ascwfbp.engine.voting.settler import Settler, Witness

__all__ = ["NEEDS_REDUCED", "Intent", "Settler", "Witness"]
