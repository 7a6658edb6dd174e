"""Plans how a model's operators and parameters are spread over devices. No torch."""

from ascwfbp.solver.layout.costs import predict
from ascwfbp.solver.layout.named import (
    data_plan,
    expert_plan,
    named_plans,
    pipelined_plan,
    plan_2d,
    plan_3d,
    replicated_plan,
    sharded_plan,
)
from ascwfbp.solver.layout.plan import Block, Plan
from ascwfbp.solver.layout.prices import Machine
from ascwfbp.solver.layout.report import layout_report
from ascwfbp.solver.layout.search import NothingFits, plan_layout

__all__ = [
    "Block",
    "Machine",
    "NothingFits",
    "Plan",
    "data_plan",
    "expert_plan",
    "layout_report",
    "named_plans",
    "pipelined_plan",
    "plan_2d",
    "plan_3d",
    "plan_layout",
    "predict",
    "replicated_plan",
    "sharded_plan",
]
