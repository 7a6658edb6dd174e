"""Turns the command line's choices into cells."""

from __future__ import annotations

import argparse
import itertools

from ascwfbp.commands.testbed.command import parse_delay, parse_rate
from ascwfbp.commands.testbed.network import LOOPBACK, MAX_HOSTS
from experiments.harness.launches import Hosts
from experiments.harness.links import PAPER_RANKS, WIRE_SHARES, conditions
from experiments.harness.trials import Cell
from experiments.suites.optimizer import simulator
from experiments.suites.optimizer.catalog import EXPERIMENTS, Experiment
from experiments.workloads.catalog import MODELS, PAPER_MODELS

MAX_SIMULATED_RANKS = 2**16


def select_cells(args: argparse.Namespace, hosts: Hosts | None) -> dict[Cell, dict[str, list[str]]]:
    """For each cell, the experiments that have it and their peers. Contention has no model."""
    cells: dict[Cell, dict[str, list[str]]] = {}
    for name in args.names:
        experiment = EXPERIMENTS[name]
        if not (experiment.simulated_links if args.simulate else experiment.links):
            fix = "Leave out --simulate" if args.simulate else "Run it with --simulate"
            raise ValueError(f"{name} cannot run on this target. {fix}")
        models = _usable(args, "models", experiment.models) if experiment.models else [""]
        peers = _usable(args, "peers", experiment.peers) if experiment.models else []
        for link, model in itertools.product(_links(args, experiment, hosts), models):
            for ranks in _ranks(args, experiment, model, hosts):
                count = len(hosts.slots) if hosts else _hosts(experiment, link, ranks)
                cell = Cell(model, link, ranks, count, _bits_per_second(link))
                cells.setdefault(cell, {})[name] = peers
    return cells


def _usable(args: argparse.Namespace, option: str, usual: tuple[str, ...]) -> list[str]:
    chosen = getattr(args, option)
    possible = PAPER_MODELS if option == "models" else simulator.MODELLED_PEERS
    if args.simulate and chosen and (others := [name for name in chosen if name not in possible]):
        raise ValueError(f"{others[0]} cannot be simulated. Choose from {', '.join(possible)}")
    return [
        name for name in dict.fromkeys(chosen or usual) if not args.simulate or name in possible
    ]


def _links(args: argparse.Namespace, experiment: Experiment, hosts: Hosts | None) -> list[str]:
    rates = [rate.lower() for rate in args.rates or []]
    if (hosts or args.simulate) and any("+" in rate for rate in rates):
        raise ValueError("only the testbed has caps and delay. Give plain --rates, as in 10gbit")
    if hosts is None:
        return rates or list(experiment.simulated_links if args.simulate else experiment.links)
    if len(rates) > 1 or {LOOPBACK, *WIRE_SHARES} & set(rates):
        raise ValueError("a cluster's links are not shaped. State their one speed: --rates 10gbit")
    return rates or [hosts.rate() if len(hosts.slots) > 1 else LOOPBACK]


def _ranks(
    args: argparse.Namespace, experiment: Experiment, model: str, hosts: Hosts | None
) -> list[int]:
    if hosts is not None:
        if args.ranks:
            raise ValueError("the hostfile's slots are the ranks. Leave out --ranks")
        return [sum(hosts.slots.values())]
    most = MAX_SIMULATED_RANKS if args.simulate else MAX_HOSTS
    if wrong := [ranks for ranks in args.ranks or [] if not 2 <= ranks <= most]:
        raise ValueError(f"--ranks must be from 2 to {most}, not {wrong[0]}")
    if args.simulate and experiment.links:
        return args.ranks or [PAPER_RANKS]
    return args.ranks or list(experiment.ranks) or [MODELS[model].hosts]


def _hosts(experiment: Experiment, link: str, ranks: int) -> int:
    if link == LOOPBACK:
        return 1
    if ranks % (count := experiment.hosts or ranks):
        raise ValueError(f"--ranks must be a multiple of the {count} hosts, not {ranks}")
    return count


def _bits_per_second(link: str) -> int:
    """A share of compute starts at any rate, and is set once the compute time is known."""
    if link == LOOPBACK:
        return 0
    cap, delay = conditions(link)
    parse_rate(cap or "1gbit", "a flow's cap")  # Mistakes are refused before anything runs.
    parse_delay(delay or "0")
    return parse_rate("1gbit" if link in WIRE_SHARES else link.partition("+")[0])
