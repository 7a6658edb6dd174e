"""Starts real ranks under a real launcher, with a deadline, and ends them by process id."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
RANKS = ROOT / "tests" / "ranks"
BIN = Path(sys.executable).parent
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "HOROVOD_DYNAMIC_PROCESS_SETS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "RES_OPTIONS": "timeout:1 attempts:3",  # torch looks up every store's name. A loss costs 5 s.
}
READ_AT_START = ("PYTHONPATH", "LD_LIBRARY_PATH", "OMP_NUM_THREADS")
NEEDS = {
    "horovod-gloo": [pytest.mark.horovod],
    "horovod-mpi": [pytest.mark.horovod, pytest.mark.mpi],
    "torchrun": [],
    "mpirun": [pytest.mark.mpi],
}


def under(launcher, *values):
    """A pytest parameter that starts with a launcher, and is skipped where that is missing."""
    setting = (launcher, *values)
    return pytest.param(setting, marks=NEEDS[launcher], id="-".join(map(str, setting)))


def again(launcher, *values):
    """As `under`, for cases that also run under another launcher. Only `make test-all` runs it."""
    first = under(launcher, *values)
    return pytest.param(*first.values, marks=[*first.marks, pytest.mark.slow], id=first.id)


def only(*cases):
    """An option for a launch, which then runs these cases alone."""
    return f"only={','.join(cases)}"


@functools.cache
def _warm_servers():
    """Two, which end with this process. Returns their folder, and what keeps them alive."""
    folder, servers = tempfile.TemporaryDirectory(prefix="ascwfbp-warm-"), []
    variables = {name: ENVIRONMENT.get(name) for name in READ_AT_START}
    Path(folder.name, "variables.json").write_text(json.dumps(variables))
    for number in range(2):
        with socket.create_server(f"{folder.name}/{number}", family=socket.AF_UNIX) as listener:
            fd = listener.fileno()
            server = [sys.executable, ROOT / "tests" / "warm_server.py", str(fd)]
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            servers.append(subprocess.Popen(server, env=ENVIRONMENT, pass_fds=[fd], **streams))
    return folder, servers


def python(role="rank", cold=False):
    """A command for Python. Unless `cold`, torch is loaded already: see warm_client.py."""
    if cold or torch.cuda.is_available():  # CUDA does not survive a fork.
        return [sys.executable]
    client = ROOT / "tests" / "warm_client.py"
    return [sys.executable, "-IS", str(client), _warm_servers()[0].name, role]


def command(launcher, ranks, script, *arguments, cold=False):
    job, count = [*python(cold=cold), str(script), *map(str, arguments)], str(ranks)
    horovodrun, torchrun = (
        [*python("launcher", cold), shutil.which(name, path=ENVIRONMENT["PATH"])]
        for name in ("horovodrun", "torchrun")
    )
    torchrun += ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", count]
    return {
        "horovod-gloo": [*horovodrun, "--gloo", "-np", count, *job],
        "horovod-mpi": [*horovodrun, "--mpi", "-np", count, *job],
        "torchrun": [*torchrun, *job[1:]] if cold else [*torchrun, "--no-python", *job],
        "mpirun": ["mpirun", "--bind-to", "none", "-np", count, *job],
    }[launcher]


def mpich_variables(folder):
    """Makes mpi4py load Debian's MPICH, whose library has another name than mpi4py asks for."""
    library = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libmpich.so.12")
    (folder / "libmpi.so.12").symlink_to(library)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": path}


def facts_in(folder, name):
    """One of the facts that ranks/averaging.py writes, for each rank that ended right."""
    return [json.loads(path.read_text())[name] for path in sorted(folder.glob("rank.*.json"))]


@dataclass
class Outcome:
    status: int | None  # None if the deadline passed.
    output: str


def run(arguments, folder, seconds=120, **environment):
    log = Path(folder) / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={**ENVIRONMENT, **environment},
        )
    family, deadline = {psutil.Process(process.pid)}, time.monotonic() + seconds
    try:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.NoSuchProcess):
                family.update(psutil.Process(process.pid).children(recursive=True))
            time.sleep(0.1)
        return Outcome(process.poll(), log.read_text())
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait(30)


class Results:
    """One launch that runs many cases. See ranks/run_cases.py."""

    def __init__(self, folder, launcher, ranks, module, *options, **environment):
        self.folder, self.ranks = folder, ranks
        script = RANKS / "run_cases.py"
        arguments = command(launcher, ranks, script, launcher, module, *options)
        self.outcome = run(arguments, folder, 400, **environment)

    def check(self, case):
        for rank in range(self.ranks):
            path = self.folder / f"{case}.{rank}.json"
            assert path.exists(), f"rank {rank} did not finish:\n{self.story()}"
            error = json.loads(path.read_text())
            assert error is None, f"rank {rank}:\n{error}"
        assert self.outcome.status == 0, self.story()

    def story(self):
        """One case's failure can end the job, and so fail the others. This names the first."""
        files = sorted(self.folder.glob("*.[0-9].json"), key=lambda path: path.stat().st_mtime)
        errors = [(path.stem, json.loads(path.read_text() or "null")) for path in files]
        first = [f"{name}: {error[-600:]}" for name, error in errors if error][: self.ranks]
        return "\n".join([*first, self.outcome.output[-6000:]])


def launches(module, *settings, environment=dict):
    """A fixture that runs a module's cases once for each `under(launcher, ranks, *options)`."""

    @pytest.fixture(scope="module", params=settings)
    def results(request, tmp_path_factory):
        launcher, ranks, *options = request.param
        folder = tmp_path_factory.mktemp("ranks")
        return Results(folder, launcher, ranks, module, *options, **environment())

    return results
