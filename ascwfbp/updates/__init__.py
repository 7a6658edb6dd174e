"""Updates that go group by group: during the next forward, or on a shard of the parameters."""

from ascwfbp.updates.checks import check_memory, check_model, check_scope
from ascwfbp.updates.clipping import norm_of_parts, scale_parts
from ascwfbp.updates.shards import refuse_pieces
from ascwfbp.updates.updater import Updater

__all__ = [
    "Updater",
    "check_memory",
    "check_model",
    "check_scope",
    "norm_of_parts",
    "refuse_pieces",
    "scale_parts",
]
