"""Usage: run_cases.py LAUNCHER MODULE [key=value ...]. Writes each case's error, or null."""

import gc
import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import ascwfbp
from ascwfbp.commands.doctor.gpu.command import AS_TWO_HOSTS
from ascwfbp.compat import devices
from ranks.jobs import Job, cases_of

launcher, module, *pairs = sys.argv[1:]
options = dict(pair.split("=") for pair in pairs)
only = options.pop("only", None)
if launcher.startswith("horovod"):
    import horovod.torch as hvd

    if module == "with_horovod" and launcher == "horovod-mpi":
        importlib.import_module("mpi4py.MPI")  # Lets MPI outlive hvd.shutdown().
    hvd.init()
torch.set_default_dtype(torch.float64)
if options.pop("hosts", None) == "apart":  # So that NCCL lets the ranks share a GPU.
    os.environ.update(AS_TWO_HOSTS, NCCL_HOSTID=f"rank{ascwfbp.rank()}")
if options.pop("device", None) == "cuda":
    device = devices.device_of_rank(ascwfbp.local_rank())
    devices.select(device)
    torch.set_default_device(device)
assert ascwfbp.size() > 1

cases = cases_of(importlib.import_module(f"ranks.{module}"))
gc.freeze()  # Or each collection, and the exit, would scan all that was imported.
for name, case in cases.items():
    if only is not None and name not in only.split(","):
        continue
    job, error = Job(**options), None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", "The schedule omits|overlap= has no effect")
            case(job)
    except BaseException:
        error = traceback.format_exc()
    job.close()
    if simulation := sys.modules.get("sim_nccl"):
        del job
        gc.collect()  # Freeing memory can break a rule too, and that belongs to this case.
        Path(f"{name}.{ascwfbp.rank()}.record").write_text(json.dumps(simulation.take_record()))
    Path(f"{name}.{ascwfbp.rank()}.json").write_text(json.dumps(error))
if torch.distributed.is_initialized():  # A worker of its that takes the GIL during exit aborts.
    torch.distributed.destroy_process_group()
