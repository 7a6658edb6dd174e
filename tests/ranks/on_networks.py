"""Usage: on_networks.py NAME... Runs a job on each network. Forked ranks share one import."""

import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401  Every optimizer imports it.

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import hosts
from networks import NETWORKS

import ascwfbp.frontends.optimizer.optimizer  # noqa: F401
from ranks import averaging

FORK = multiprocessing.get_context("fork")


def run_rank(name, index, variables):
    hosts.enter(f"host{index}")
    os.environ.update(variables)
    try:
        averaging.main(folder=name)
    except Exception:
        Path(name, f"error.{variables['RANK']}").write_text(traceback.format_exc())


def run_job(name):
    network = NETWORKS[name]
    Path(name).mkdir()
    hosts.build(network.hosts)
    places = [(i, local) for i, host in enumerate(network.hosts) for local in range(host.ranks)]
    for rank, (index, local) in enumerate(places):
        place = {"RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": len(places), "MASTER_PORT": 29500}
        variables = network.variables | network.hosts[index].variables
        variables |= {key: str(value) for key, value in place.items()}
        FORK.Process(target=run_rank, args=(name, index, variables)).start()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        job = FORK.Process(target=run_job, args=(name,))
        job.start()
        job.join(20)
