"""Finds the job's ranks, and runs collectives among them: on several lanes, with deadlines."""

from ascwfbp.lanes.lane import Work, part_range
from ascwfbp.lanes.lanes import TRANSPORTS, Lanes
from ascwfbp.lanes.twins import Route

__all__ = ["TRANSPORTS", "Lanes", "Route", "Work", "part_range"]
