"""One rank: answers the driver's requests, one line of JSON each, and sleeps between them."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import socket
import sys
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ascwfbp.commands.testbed.network import set_rate
from experiments.harness.environment import describe_machine
from experiments.harness.rank import contention
from experiments.harness.rank.jobs import build_job
from experiments.harness.rank.peers import TIMEOUT_SECONDS
from experiments.harness.rank.solo import measure_workload
from experiments.harness.rank.training import Trainer
from experiments.harness.trials import Settings, Trial

IDLE_SECONDS = 3600
PATIENCE = timedelta(seconds=TIMEOUT_SECONDS)


class Worker:
    """The methods without an underscore are the requests."""

    def __init__(self) -> None:
        self.rank, self._size, self._local_rank = _find_place()
        self._store: Any = None
        if self.rank == 0:
            listener = socket.create_server((os.environ["MASTER_ADDR"], 0), backlog=4096)
            self._store = dist.TCPStore(
                *listener.getsockname(),
                is_master=True,
                timeout=PATIENCE,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=False,
            )

    def hello(self) -> dict[str, Any]:
        gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
        machine = describe_machine() | {"gpus": gpus}
        return {"port": self._store and self._store.port, "machine": machine}

    def start(self, port: int, settings: dict[str, Any]) -> None:
        self._settings = Settings(**settings)
        on_gpu = self._settings.device == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._local_rank % torch.cuda.device_count())
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=self._store
            or dist.TCPStore(os.environ["MASTER_ADDR"], port, timeout=PATIENCE, use_libuv=False),
            rank=self.rank,
            world_size=self._size,
            timeout=PATIENCE,
        )
        self._trainer = Trainer(self._settings)
        gc.freeze()  # These are imported modules, which take long to scan.

    def shape(self, hosts: int, bits_per_second: int) -> None:
        if self.rank == 0:
            set_rate(hosts, bits_per_second)

    def workload(self, model: str) -> str:
        return measure_workload(build_job(model, self.rank, self._settings)).to_json()

    def trial(self, trial: dict[str, Any]) -> dict[str, Any]:
        return asdict(self._trainer.run(Trial(**trial)))

    def keep(self, trials: list[dict[str, Any]]) -> None:
        self._trainer.keep([Trial(**trial) for trial in trials])

    def contention(self, rounds: int) -> dict[str, Any]:
        return contention.measure(self._settings.device, rounds)


def _find_place() -> tuple[int, int, int]:
    """The rank, the number of ranks, and the rank on this host."""
    environment = os.environ
    if "HOROVOD_RANK" in environment:
        names = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK")
        rank, size, local_rank = (int(environment[name]) for name in names)
        return rank, size, local_rank
    # MPI starts only once in a process. Started here, it outlives each hvd.shutdown().
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return world.rank, world.size, world.Split_type(MPI.COMM_TYPE_SHARED).rank


def _connect(address: str) -> socket.socket:
    if not address.startswith("/"):
        host, _, port = address.rpartition(":")
        return socket.create_connection((host, int(port)), timeout=IDLE_SECONDS)
    driver = socket.socket(socket.AF_UNIX)
    driver.settimeout(IDLE_SECONDS)
    driver.connect(address)
    return driver


def main(address: str) -> None:
    torch.set_num_threads(1)
    worker = Worker()
    # An interrupted driver hangs up without reading the last answer.
    with _connect(address) as driver, contextlib.suppress(ConnectionError):
        driver.sendall(f"{os.environ['EXPERIMENTS_TOKEN']} {worker.rank}\n".encode())
        for line in driver.makefile():
            name, arguments = json.loads(line)
            driver.sendall(json.dumps(getattr(worker, name)(**arguments)).encode() + b"\n")
    if dist.is_initialized():
        worker.keep([])
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
