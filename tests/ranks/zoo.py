"""Each architecture under each kind of layout, beside one process. The ranks are two."""

import dataclasses

import pytest
from parallel.parallel_checks import assert_trains_alike, case
from parallel.zoo import ZOO

from ascwfbp.parallel.runtime import Runtime
from ascwfbp.solver import layout
from ranks.jobs import in_float32


def leanest(graph, devices, split_batch=False):
    """Every block recomputes, if it may, and none keeps its weights."""
    plan = layout.sharded_plan(graph, devices, split_batch)
    blocks = [layout.Block(name, recomputes=graph.repeats_safely) for name in graph.blocks]
    return dataclasses.replace(plan, blocks=blocks)


def trains(name):
    @case
    @in_float32()
    def under_each_plan(job):
        assert_trains_alike(ZOO[name], layout.expert_plan, (4, 4), 2e-4, rows=4)
        for plan in (layout.data_plan, leanest):
            with pytest.MonkeyPatch.context() as patch:
                if name != "resnet":  # Whose BatchNorm needs the whole batch.
                    patch.setattr(Runtime, "run", None)
                found = assert_trains_alike(ZOO[name], plan, (4, 6), 2e-4, rows=4)
            assert plan is layout.data_plan or len(found.blocks) >= 2

    return under_each_plan


globals().update({name: trains(name) for name in ZOO})
