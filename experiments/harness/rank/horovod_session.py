"""Starts Horovod for one trial at a time, so that its polling thread never slows another peer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from experiments.harness.trials import HOROVOD_FUSION_MIB, PEERS, Trial


@contextmanager
def horovod_running(variables: dict[str, str]) -> Iterator[Any]:
    import horovod.torch as hvd

    before = dict(os.environ)
    os.environ.update(variables)
    hvd.init()
    yield hvd
    hvd.shutdown()
    for name in variables.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


class HorovodSessions:
    """Made on every rank, once torch.distributed is up."""

    def __init__(self) -> None:
        # While this is set, ascwfbp starts Horovod itself.
        self._size = os.environ.pop("HOROVOD_SIZE", None)
        # A job of ours that is merely alive must not change how Horovod runs.
        os.environ["ASCWFBP_HOROVOD_REST"] = "0"
        self._server: Any = None
        self._slots: list[Any] = []

    def prepare(self, trial: Trial, scale: float) -> dict[str, str]:
        """The variables for the trial's `horovod_running`. This is a collective."""
        fusion_mib = trial.bucket_mib or HOROVOD_FUSION_MIB * scale
        variables = {
            "HOROVOD_FUSION_THRESHOLD": str(round(fusion_mib * 2**20)),
            "ASCWFBP_HOROVOD_REST": str(int(PEERS[trial.peer].horovod == "resting")),
        }
        if trial.cycle_ms:
            variables["HOROVOD_CYCLE_TIME"] = str(trial.cycle_ms)
        if self._size is not None:
            variables["HOROVOD_SIZE"] = self._size
            variables["HOROVOD_GLOO_RENDEZVOUS_ADDR"] = os.environ["MASTER_ADDR"]
            variables["HOROVOD_GLOO_RENDEZVOUS_PORT"] = str(self._clear_rendezvous())
        return variables

    def _clear_rendezvous(self) -> int:
        """horovodrun's server can hand out the last hvd.init()'s addresses, so rank 0 runs one."""
        from horovod.runner.http.http_server import RendezvousServer

        if not self._slots:
            port = 0
            if dist.get_rank() == 0:
                self._server = RendezvousServer()
                port = self._server.start()
            numbers = ("local_rank", "local_size", "cross_size")
            slot = SimpleNamespace(
                **{name: int(os.environ[f"HOROVOD_{name.upper()}"]) for name in numbers},
                hostname=os.environ["HOROVOD_HOSTNAME"],
                size=dist.get_world_size(),
                port=port,
            )
            self._slots = [None] * dist.get_world_size()
            dist.all_gather_object(self._slots, slot)
        if self._server is not None:
            self._server.init(self._slots)
        dist.barrier()
        return int(self._slots[0].port)
