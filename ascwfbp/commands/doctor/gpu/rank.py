"""One rank of the GPU checks. Arguments: FOLDER CHECK... It writes a result for each check."""

from __future__ import annotations

import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import ascwfbp
from ascwfbp.base.files import write_whole
from ascwfbp.commands.doctor.gpu import faults, speed, weights
from ascwfbp.commands.doctor.gpu.training import Check, Result
from ascwfbp.commands.doctor.probes import ABSENT, FAILED, OK
from ascwfbp.compat import devices
from ascwfbp.lanes import nccl_settings


def machine(device: torch.device) -> Result:
    count = devices.gpu_count()
    facts: Result = {"torch": torch.__version__, "cuda": torch.version.cuda, "gpus": count}
    if not count:
        why = "was built for the CPU" if torch.version.cuda is None else "sees no GPU"
        fact = (
            f"torch {torch.__version__} {why}, so nothing was checked. Run this where nvidia-smi "
            "lists a GPU, with a CUDA build of torch, and with CUDA_VISIBLE_DEVICES unset."
        )
        return {"state": ABSENT, "fact": fact, **facts}
    if reason := nccl_settings.why_unusable():
        return {"state": FAILED, "fact": f"{reason}. Install today's torch.", **facts}
    name, nccl = devices.model_name(device), ".".join(map(str, devices.nccl_version()))
    where = "Two ranks share it, posing as two hosts" if count == 1 else "Two ranks have one each"
    fact = f"{count} x {name}, torch {torch.__version__}, NCCL {nccl}. {where}."
    return {"state": OK, "fact": fact, **facts, "gpu": name, "nccl": nccl}


CHECKS: dict[str, Check] = {"machine": machine, **weights.CHECKS, **speed.CHECKS, **faults.CHECKS}


def main(folder: str, *names: str) -> None:
    rank = ascwfbp.rank()
    device = devices.device_of_rank(ascwfbp.local_rank())
    devices.select(device)
    if ascwfbp.size() > 1:  # For DDP, and for the collectives that a script makes beside ours.
        nccl_settings.prepare(None)
        dist.init_process_group("cpu:gloo,cuda:nccl" if devices.is_gpu(device) else "gloo")
    for name in names:
        try:
            result = CHECKS[name](device)
        except Exception as error:
            traceback.print_exc()
            result = {"state": FAILED, "fact": f"On rank {rank}, {type(error).__name__}: {error}"}
        write_whole(Path(folder, f"{name}.{rank}.json"), json.dumps(result).encode())
        if result["state"] == FAILED or name in faults.CHECKS:
            raise SystemExit(1)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
