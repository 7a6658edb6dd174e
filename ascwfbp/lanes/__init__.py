"""Finds the job's ranks, and runs collectives among them: on several lanes, with deadlines."""

from ascwfbp.lanes.hosts import ByHosts
from ascwfbp.lanes.lane import Work, part_range
from ascwfbp.lanes.lanes import TRANSPORTS, Lanes

__all__ = ["TRANSPORTS", "ByHosts", "Lanes", "Work", "part_range"]
