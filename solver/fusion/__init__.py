"""Chooses how to cut a backward graph into regions, together with how its gradients travel."""

from ascwfbp.solver.fusion.graph import Candidate, Graph, Node
from ascwfbp.solver.fusion.search import Found, search
from ascwfbp.solver.fusion.step import Link, Step

__all__ = ["Candidate", "Found", "Graph", "Link", "Node", "Step", "search"]
