"""Updates that go group by group: during the next forward, or on a shard of the parameters."""

from ascwfbp.updates.clipping import clip_parts
from ascwfbp.updates.shards import check_shardable, refuse_pieces
from ascwfbp.updates.stepper import check_scope
from ascwfbp.updates.updater import Updater

__all__ = ["Updater", "check_scope", "check_shardable", "clip_parts", "refuse_pieces"]
