"""Plans which gradients travel together and on which lane. Pure functions on frozen data."""

from ascwfbp.solver.baselines import buckets
from ascwfbp.solver.bounds import lower_bound
from ascwfbp.solver.cycle.bounds import cycle_lower_bound
from ascwfbp.solver.cycle.solve import solve_cycle
from ascwfbp.solver.network import Curve, Network
from ascwfbp.solver.robust import solve_robustly
from ascwfbp.solver.schedule import MAX_LANES, Schedule, Slice, Transfer
from ascwfbp.solver.simulator import Span, Timeline, simulate
from ascwfbp.solver.split import split_large
from ascwfbp.solver.strategies import STRATEGIES, check_strategy, is_strategy, solve
from ascwfbp.solver.workload import CodecCost, Gradient, Workload

__all__ = [
    "MAX_LANES",
    "STRATEGIES",
    "CodecCost",
    "Curve",
    "Gradient",
    "Network",
    "Schedule",
    "Slice",
    "Span",
    "Timeline",
    "Transfer",
    "Workload",
    "buckets",
    "check_strategy",
    "cycle_lower_bound",
    "is_strategy",
    "lower_bound",
    "simulate",
    "solve",
    "solve_cycle",
    "solve_robustly",
    "split_large",
]
