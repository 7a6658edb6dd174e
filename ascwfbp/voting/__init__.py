"""The ranks' agreement on when a round ends, who gets its sums, and that they are still alike."""

from ascwfbp.voting.ballots import Intent
from ascwfbp.voting.guard import NEEDS_REDUCED
from ascwfbp.voting.masters import Masters
from ascwfbp.voting.replicas import Replicas
from ascwfbp.voting.settler import Settler

__all__ = ["NEEDS_REDUCED", "Intent", "Masters", "Replicas", "Settler"]
