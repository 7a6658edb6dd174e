"""A graph's operators with their measured times, and estimates of them compiled as regions.

Importing this package does not load torch. `capturing.py` and `training/` do.
"""

from ascwfbp.profiler.operators.estimators import Estimator
from ascwfbp.profiler.operators.records import Machine, Operand, Operator, OperatorGraph, Region
from ascwfbp.profiler.operators.trained import estimator

__all__ = ["Estimator", "Machine", "Operand", "Operator", "OperatorGraph", "Region", "estimator"]
