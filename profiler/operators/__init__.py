"""A graph's operators with their measured times, and estimates of them compiled as regions."""

from ascwfbp.profiler.operators.plain import Sum, Traffic
from ascwfbp.profiler.operators.records import Machine, Operand, Operator, OperatorGraph, Region

Estimator = Sum | Traffic

__all__ = ["Estimator", "Machine", "Operand", "Operator", "OperatorGraph", "Region", "estimator"]


def estimator(name: str | None = None) -> Estimator:
    return Sum() if name == "sum" else Traffic()
