"""Runs the GPU checks on two local ranks, under deadlines, and writes what they found."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ascwfbp.base.files import write_whole
from ascwfbp.base.outputs import check_output
from ascwfbp.commands.doctor.gpu.catalog import CHECKS, FAULTS
from ascwfbp.commands.doctor.probes import ABSENT, FAILED
from ascwfbp.commands.processes import end_tree
from ascwfbp.compat.launchers import outside_the_job

KIND, VERSION = "gpu doctor", 1
OUTPUT, SECONDS = "gpu-doctor.json", 280
CHECK_SHARE = 0.4  # Of all the time, for one check. Compiling is the slowest.
RANK = [sys.executable, "-m", "ascwfbp.commands.doctor.gpu.rank"]
# NCCL refuses two ranks on one GPU only if they are also on one host, and takes our word for that.
AS_TWO_HOSTS = {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_SOCKET_IFNAME": "lo"}

Result = dict[str, Any]
Show = Callable[[str, str, str], None]


def examine(names: Sequence[str], output: Path, seconds: float, show: Show) -> bool:
    """Whether every check passed. `output` is rewritten after each, so it outlasts a Ctrl-C."""
    check_output(output, "--output", KIND)
    began = time.monotonic()
    found: Result = {"kind": KIND, "version": VERSION, "passed": False, "checks": {}}

    def save() -> None:
        found["seconds"] = round(time.monotonic() - began, 1)
        write_whole(output, f"{json.dumps(found, indent=2)}\n".encode())

    save()
    with tempfile.TemporaryDirectory() as folder:
        jobs = _Jobs(Path(folder), began + seconds, seconds * CHECK_SHARE)
        ((_, machine),) = jobs.run(["machine"], ranks=1)
        found["machine"] = machine
        show(machine["state"], "machine", machine["fact"])
        save()
        if machine["state"] in (ABSENT, FAILED):
            return False
        jobs.share_gpu = machine["gpus"] == 1
        left = [name for name in CHECKS if name in names]
        while left:
            together = left[:1] if left[0] in FAULTS else [n for n in left if n not in FAULTS]
            for name, result in jobs.run(together):
                left.remove(name)
                found["checks"][name] = {"about": CHECKS[name], **result}
                show(result["state"], name, result["fact"])
                save()
    found["passed"] = all(check["state"] != FAILED for check in found["checks"].values())
    save()
    return bool(found["passed"])


class _Jobs:
    def __init__(self, folder: Path, deadline: float, check_seconds: float) -> None:
        self.share_gpu = False
        self._folder, self._deadline, self._check_seconds = folder, deadline, check_seconds

    def run(self, names: list[str], ranks: int = 2) -> Iterator[tuple[str, Result]]:
        """One job's results. It stops at a failure, after which the ranks may be out of step."""
        if time.monotonic() > self._deadline:
            fact = "It did not run, as the time was spent. Raise --timeout."
            yield from ((name, {"state": FAILED, "fact": fact}) for name in names)
            return
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        with contextlib.ExitStack() as stack:
            children: list[subprocess.Popen[bytes]] = []
            for environment in self._environments(ranks):
                with (folder / f"log.{len(children)}").open("wb") as log:
                    child = subprocess.Popen(
                        [*RANK, str(folder), *names],
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        env=environment,
                    )
                stack.callback(end_tree, child)
                children.append(child)
            for name in names:
                began = time.monotonic()
                result = self._await(folder, name, children[:1] if name in FAULTS else children)
                result["seconds"] = round(time.monotonic() - began, 1)
                if result["state"] == FAILED:
                    logs = sorted(folder.glob("log.*"))
                    result["logs"] = [log.read_text(errors="replace")[-8000:] for log in logs]
                yield name, result
                if result["state"] == FAILED:
                    return

    def _await(self, folder: Path, name: str, children: list[subprocess.Popen[bytes]]) -> Result:
        """The first failure, else rank 0's result. After a fault, the survivor must also end."""
        deadline = min(self._deadline, time.monotonic() + self._check_seconds)
        paths = [folder / f"{name}.{rank}.json" for rank in range(len(children))]
        while True:
            statuses = [child.poll() for child in children]
            results = [json.loads(path.read_bytes()) for path in paths if path.exists()]
            if failures := [result for result in results if result["state"] == FAILED]:
                return dict(failures[0])
            if len(results) == len(paths) and (name not in FAULTS or None not in statuses):
                return dict(results[0])
            for rank, (status, path) in enumerate(zip(statuses, paths, strict=True)):
                if status is not None and not path.exists():
                    return {"state": FAILED, "fact": f"Rank {rank} ended with status {status}."}
            if time.monotonic() > deadline:
                what = "The survivor did not exit" if results and name in FAULTS else "It hung"
                return {"state": FAILED, "fact": f"{what}, or needs a higher --timeout."}
            time.sleep(0.05)

    def _environments(self, ranks: int) -> Iterator[dict[str, str]]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = {k: v for k, v in outside_the_job().items() if not k.startswith("ASCWFBP_")}
        shared = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", **shared}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        shared["ASCWFBP_CACHE"] = str(self._folder / "cache")
        for rank in range(ranks):
            own = {**AS_TWO_HOSTS, "NCCL_HOSTID": f"rank{rank}"} if self.share_gpu else {}
            yield {**shared, **own, "RANK": str(rank), "LOCAL_RANK": str(rank)}
