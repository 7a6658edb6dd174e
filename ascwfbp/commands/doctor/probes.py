"""The checks of `ascwfbp doctor`. Each may crash or hang, so each runs as a process of its own."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from ascwfbp.compat.launchers import MPICH_FIX
from ascwfbp.compat.versions import torch_is_at_least

OK, ABSENT, WARNING, FAILED = "ok", "absent", "warning", "FAILED"
LANE_SECONDS = 30

TORCH_FIX = "Run `pip install --force-reinstall 'torch>=2.4'`, then `ascwfbp install-horovod`."
KERNELS_FIX = "They are slow on the CPU. Install a C compiler, and then ascwfbp again."
HOROVOD_FIX = "Run `ascwfbp install-horovod --force`, which builds it for this torch."
MPI_FIX = (
    "Put the mpirun of the MPI that mpi4py loads first on PATH, or build mpi4py for yours: "
    "`pip install --force-reinstall --no-cache-dir --no-binary mpi4py mpi4py`. " + MPICH_FIX
)
NCCL_FIX = (
    "Run this with NCCL_DEBUG=INFO for the reason. Meanwhile, transport='gloo' needs no NCCL."
)
INTERFACE_FIX = "Choose one that all hosts share, with interface= or GLOO_SOCKET_IFNAME."

# Ranks that a foreign mpirun starts each believe that they are alone.
TWO_RANKS = "from mpi4py import MPI; raise SystemExit(MPI.COMM_WORLD.allreduce(1) != 2)"
OPEN_MPI_ANYWHERE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class Finding(NamedTuple):
    state: str
    fact: str
    fix: str = ""


def check_torch(interface: str | None) -> Finding:
    import torch

    from ascwfbp.wire import has_kernels

    if not torch_is_at_least("2.4"):
        return Finding(FAILED, f"torch {torch.__version__} is older than 2.4.", TORCH_FIX)
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        return Finding(FAILED, f"torch {torch.__version__} was built without Gloo.", TORCH_FIX)
    _all_reduce("cpu", "gloo")
    fact = f"torch {torch.__version__} ran an all-reduce on a Gloo lane."
    if not has_kernels():
        return Finding(WARNING, f"{fact} The codecs for wire= are not compiled.", KERNELS_FIX)
    return Finding(OK, fact)


def check_horovod(interface: str | None) -> Finding:
    if importlib.util.find_spec("horovod") is None:
        fact = "Horovod is not installed. torchrun and mpirun work without it."
        return Finding(ABSENT, fact, "For horovodrun, run `ascwfbp install-horovod`.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import horovod.torch as hvd
    if not hasattr(hvd, "init"):
        return Finding(FAILED, "Horovod imports, but its torch extension is missing.", HOROVOD_FIX)
    if any("installed with version" in str(warning.message) for warning in caught):
        return Finding(FAILED, "Horovod was built for another version of torch.", HOROVOD_FIX)
    import horovod
    import torch

    hvd.init()
    if hvd.allreduce(torch.full((3,), 2.0)).tolist() != [2.0] * 3:
        return Finding(FAILED, "Horovod's all-reduce gave a wrong result.", HOROVOD_FIX)
    parts = ("Gloo", "MPI", "CUDA", "NCCL")
    built = [name for name in parts if getattr(hvd, f"{name.lower()}_built")()]
    fact = f"Horovod {horovod.__version__} ran an all-reduce. It has {', '.join(built)}."
    cpu_only = torch.version.cuda is not None and "CUDA" not in built
    if cpu_only:
        fact += " It takes no CUDA tensors."
    if shutil.which("horovodrun") is None:
        fix = f"Activate the environment, or add {Path(sys.executable).parent} to PATH."
        return Finding(WARNING, f"{fact} But horovodrun is not on PATH.", fix)
    if cpu_only:
        from ascwfbp.commands.install_horovod.recipe import way_round
        from ascwfbp.compat.devices import gpu_count

        state = WARNING if gpu_count() else OK
        return Finding(state, fact, way_round(str(torch.version.cuda)))
    return Finding(OK, fact)


def check_mpi(interface: str | None) -> Finding:
    launcher = shutil.which("mpirun") or shutil.which("mpiexec")
    if launcher is None:
        fact = "There is no mpirun on PATH. torchrun and `horovodrun --gloo` work without it."
        return Finding(ABSENT, fact, "For MPI, run `apt-get install openmpi-bin libopenmpi-dev`.")
    if importlib.util.find_spec("mpi4py") is None:
        fact = f"{launcher} is there, but not mpi4py."
        fix = "For transport='mpi', or mpirun without Horovod, run `pip install mpi4py`."
        return Finding(ABSENT, fact, fix)
    # Before this process starts MPI, after which mpirun would refuse to nest.
    command = [launcher, "-np", "2", sys.executable, "-c", TWO_RANKS]
    status = subprocess.run(command, env=OPEN_MPI_ANYWHERE | dict(os.environ)).returncode
    from mpi4py import MPI

    library = MPI.Get_library_version().replace("\n", ",").split(",")[0].strip("\0 ")
    if status != 0:
        fact = f"Two ranks under {launcher} did not meet. mpi4py loads {library}."
        return Finding(FAILED, fact, MPI_FIX)
    fact = f"Two ranks met under {launcher}, with {library}."
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        fix = "Unset MPI4PY_RC_THREAD_LEVEL, use an MPI that has it, or use transport='gloo'."
        return Finding(WARNING, f"{fact} But transport='mpi' needs MPI_THREAD_MULTIPLE.", fix)
    return Finding(OK, fact)


def check_nccl(interface: str | None) -> Finding:
    import torch

    from ascwfbp.compat import devices
    from ascwfbp.lanes.nccl_settings import why_unusable

    cuda_torch = "Install a CUDA build of torch that suits the driver which nvidia-smi shows."
    if not devices.gpu_count():
        if shutil.which("nvidia-smi") is None:
            return Finding(ABSENT, "There is no GPU, so gradients travel over Gloo or MPI.")
        fact = f"There is an NVIDIA driver, but torch {torch.__version__} sees no GPU."
        return Finding(WARNING, fact, f"Check CUDA_VISIBLE_DEVICES. {cuda_torch}")
    if reason := why_unusable():
        return Finding(WARNING, f"{reason}, so Gloo carries gradients.", cuda_torch)
    _all_reduce("cuda:0", "nccl")
    name = devices.model_name(torch.device("cuda:0"))
    return Finding(OK, f"NCCL ran an all-reduce on {name}. `ascwfbp doctor --gpu` checks training.")


def check_interface(interface: str | None) -> Finding:
    from ascwfbp.lanes import interface as host

    allowed = host.allowed_addresses(interface)
    if not allowed:
        return Finding(FAILED, "No interface is up and has an address.", "Run `ip link set lo up`.")
    masters = host.look_up(os.environ.get("MASTER_ADDR", ""))
    address = next(iter(host.by_preference(allowed, masters) or allowed))
    name, links = allowed[address], psutil.net_if_stats()
    speed = links[name].speed if name in links else 0
    details = f"{address}, {speed} Mbit/s" if speed > 0 else address
    fact = f"A job on several hosts would first try {name} ({details})."
    if name in links and not links[name].isup:
        return Finding(FAILED, f"{fact} But it is down.", f"Bring it up. {INTERFACE_FIX}")
    for hint in host.NAMING_VARIABLES:
        if strange := [n for n in os.environ.get(hint, "").split(",") if n and n not in links]:
            fix = f"Unset it, or set it to one of {', '.join(links)}."
            return Finding(FAILED, f"{hint} names {strange[0]}, which this host lacks.", fix)
    if host.is_loopback(address):
        return Finding(WARNING, f"{fact} No other host can reach it.", INTERFACE_FIX)
    # Virtual interfaces claim speeds that mean nothing.
    real = [n for n in links if links[n].isup and Path("/sys/class/net", n, "device").exists()]
    if faster := [n for n in real if links[n].speed > speed > 0]:
        fact += f" But {faster[0]} runs at {links[faster[0]].speed} Mbit/s."
        return Finding(WARNING, fact, f"If it joins your hosts, set interface={faster[0]!r}.")
    return Finding(OK, fact)


def _all_reduce(device: str, transport: str) -> None:
    """One rank's, on loopback. It still reaches the private names of torch that lanes need."""
    import torch

    from ascwfbp.lanes import Lanes
    from ascwfbp.lanes.world import World

    loopback = next(name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))
    lanes = Lanes(World(rank=0, size=1), LANE_SECONDS, loopback)
    lanes.open([torch.device(device)], 1, transport)
    lanes.wait(lanes.all_reduce(0, torch.ones(8, device=device)), "An all-reduce")
    lanes.close()


# Each check, and the fix for when it raises, crashes or hangs.
PROBES: dict[str, tuple[Callable[[str | None], Finding], str]] = {
    "torch": (check_torch, TORCH_FIX),
    "horovod": (check_horovod, HOROVOD_FIX),
    "mpi": (check_mpi, MPI_FIX),
    "nccl": (check_nccl, NCCL_FIX),
    "interface": (check_interface, INTERFACE_FIX),
}


def main(part: str, result: str, interface: str) -> None:
    check, fix = PROBES[part]
    try:
        finding = check(interface or None)
    except Exception as error:
        if part in ("nccl", "interface") and "torch" not in sys.modules:
            finding = Finding(FAILED, "It cannot be checked, as torch does not load.", TORCH_FIX)
        else:
            finding = Finding(FAILED, f"{type(error).__name__}: {error}", fix)
    Path(result).write_text(json.dumps(finding), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
