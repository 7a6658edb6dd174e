"""Which ranks a process finds: under real launchers, and with the variables of the others."""

import os
import socket
import sys
import time
from concurrent import futures

import pytest
import torch
import torch.distributed as dist
from launching import RANKS, command, facts_in, mpich_variables, run

import ascwfbp
from ascwfbp.compat import launchers
from ascwfbp.lanes import rendezvous
from ascwfbp.lanes.interface import suits_nccl

AVERAGING = [sys.executable, str(RANKS / "averaging.py")]
SBATCH = "SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"
MPIRUN = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=2"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.fixture
def started_with(monkeypatch):
    """Gives this process a launcher's variables, and neither Horovod nor mpi4py."""
    for name in {name for launcher in launchers.LAUNCHERS for name in launcher} & {*os.environ}:
        monkeypatch.delenv(name)
    for module in ("mpi4py", "mpi4py.MPI", "horovod.torch"):
        monkeypatch.setitem(sys.modules, module, None)

    def start(text):
        for name, value in variables(text).items():
            monkeypatch.setenv(name, value)

    return start


@pytest.mark.parametrize(
    "text",
    [
        SBATCH,
        "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 PMIX_RANK=0",
        f"{SRUN} WORLD_SIZE=1",
        f"{SRUN} PMI_RANK=3 PMI_SIZE=4 WORLD_SIZE=1 RANK=0",
        f"{SRUN} OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0",
        f"{SRUN} HOROVOD_SIZE=1 HOROVOD_RANK=0",
        f"{MPIRUN} WORLD_SIZE=1 RANK=0 TORCHELASTIC_RUN_ID=none",
        "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1",
        "PMI_ID=0 MPI_LOCALNRANKS=1",
        "PALS_RANKID=0 PALS_LOCAL_SIZE=1 PMIX_RANK=0",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1",
        "RANK=0",
        "RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=",
    ],
)
def test_a_lone_process_needs_no_mpi(started_with, text):
    started_with(text)
    assert (ascwfbp.rank(), ascwfbp.local_rank(), ascwfbp.size()) == (0, 0, 1)


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        (SRUN, "SLURM_STEP_NUM_TASKS=4"),
        ("SLURM_PROCID=2", "SLURM_PROCID=2"),
        (f"{SBATCH} {MPIRUN}", "OMPI_COMM_WORLD_SIZE=4"),
        (f"{MPIRUN} WORLD_SIZE=1 RANK=0", "OMPI_COMM_WORLD_SIZE=4"),
        ("MV2_COMM_WORLD_SIZE=2", "MV2_COMM_WORLD_SIZE=2"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_SIZE=2"),
        ("PMI_RANK=1", "PMI_RANK=1"),
        ("PMI_ID=1 MPI_LOCALNRANKS=1", "PMI_ID=1"),
        ("PMI_ID=0 MPI_LOCALNRANKS=2 SLURM_STEP_NUM_TASKS=1", "MPI_LOCALNRANKS=2"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=12 PMIX_RANK=0", "PALS_LOCAL_SIZE=12"),
        ("PALS_RANKID=1 PALS_LOCAL_SIZE=1", "PALS_RANKID=1"),
        ("ALPS_APP_PE=5", "ALPS_APP_PE=5"),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=6", "JSM_NAMESPACE_SIZE=6"),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "FLUX_JOB_SIZE=2"),
        (f"{SBATCH} PMIX_RANK=1", "PMIX_RANK=1"),
    ],
)
def test_one_rank_of_several_is_told_how_to_join_them(started_with, text, sign):
    started_with(text)
    with pytest.raises(RuntimeError, match=f"several ranks .*{sign}.*pip install mpi4py"):
        ascwfbp.size()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=1", r"\(RANK=1\).* Set WORLD_SIZE"),
        ("RANK=0 LOCAL_WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2.* Set WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK from 0 to WORLD_SIZE - 1"),
        ("RANK=2 WORLD_SIZE=2", "RANK from 0 to WORLD_SIZE - 1"),
        ("RANK=1 WORLD_SIZE=1", "Correct WORLD_SIZE"),
        ("HOROVOD_RANK=1", "Set HOROVOD_SIZE"),
        ("WORLD_SIZE=two", "WORLD_SIZE is 'two'"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR= MASTER_PORT=1", "Set them to rank 0's host"),
    ],
)
def test_variables_that_describe_no_job_are_refused(started_with, text, message):
    started_with(text)
    with pytest.raises((RuntimeError, ValueError), match=message):
        ascwfbp.broadcast_parameters(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SRUN, 1),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", 1),
        (f"{SRUN} RANK=3 WORLD_SIZE=4 LOCAL_RANK=0", 0),
        (f"{SRUN} LOCAL_RANK=0", 0),
        (f"{SBATCH} {MPIRUN}", 2),
        (f"{MPIRUN} RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", 2),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1", 1),
        (SBATCH, None),
        ("SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=3 SLURM_LOCALID=0", None),
    ],
)
def test_the_local_rank_is_from_the_launcher_of_rank_3_of_4(started_with, text, expected):
    started_with(text)
    assert launchers.local_rank_of(3, 4) == expected


def test_a_local_rank_that_nobody_gives_is_refused(started_with):
    started_with(f"{SBATCH} RANK=1 WORLD_SIZE=2")
    with pytest.raises(RuntimeError, match=r"Rank 1 of 2.* Set LOCAL_RANK"):
        ascwfbp.local_rank()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", "lo docker0 eth1 eth10 ib0"),
        ("eth", "eth1 eth10"),
        ("ib,eth1", "eth1 eth10 ib0"),
        ("=eth1,ib", "eth1"),
        ("^docker,lo", "eth1 eth10 ib0"),
        ("^=eth1,docker", "lo docker0 eth10 ib0"),
        ("ib0:1,", "ib0"),
    ],
)
def test_nccls_patterns(monkeypatch, pattern, expected):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", pattern)
    names = ["lo", "docker0", "eth1", "eth10", "ib0"]
    assert list(filter(suits_nccl, names)) == expected.split()


@pytest.mark.parametrize(("rank", "absent"), [(0, 1), (1, 0)])
def test_timeout_covers_the_rendezvous(started_with, rank, absent):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started_with(f"RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
    broadcast, began = ascwfbp.broadcast_parameters, time.monotonic()
    with pytest.raises(ascwfbp.CommunicationError, match=f"No word from rank {absent}"):
        broadcast(torch.nn.Linear(1, 1), timeout=0.5)
    assert time.monotonic() - began < 10


def test_what_earlier_ranks_left_in_the_store_is_ignored():
    store = dist.HashStore()

    def gather(ranks, word, seconds):
        with futures.ThreadPoolExecutor(3) as pool:
            calls = []
            for rank in ranks:
                calls.append(pool.submit(rendezvous.gather, store, rank, 3, word, seconds))
                time.sleep(0.05)
        return [str(call.exception() or " ".join(call.result())) for call in calls]

    for order in ([0, 1, 2], [2, 1, 0]):
        assert gather([0, 1], "old", 0.5) == ["No word from rank 2"] * 2
        assert gather([2], "older", 0.1) == ["No word from rank 0"]
        assert gather(order, "new", 10) == ["new new new"] * 3
        assert gather(order, "next", 10) == ["next next next"] * 3


@pytest.mark.slow
def test_spawned_ranks_under_sbatch(tmp_path):
    script = [sys.executable, str(RANKS / "spawning.py")]
    outcome = run(script, tmp_path, GLOO_SOCKET_IFNAME="lo", **variables(SBATCH))
    assert outcome.status == 0, outcome.output
    assert facts_in(tmp_path, "local_rank") == [0, 1] and facts_in(tmp_path, "size") == [2, 2]


@pytest.mark.mpich
@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("-pmi-port -n 2", 2),
        pytest.param("-n 2", 2, marks=pytest.mark.slow),
        pytest.param("-pmi-port -n 1", 1, marks=pytest.mark.slow),
    ],
)
def test_mpich_starts_the_ranks_and_carries_their_gradients(tmp_path, options, size):
    launcher = ["mpiexec.mpich", *options.split()]
    outcome = run([*launcher, *AVERAGING, "mpi"], tmp_path, **mpich_variables(tmp_path))
    assert outcome.status == 0, outcome.output
    assert facts_in(tmp_path, "local_rank") == list(range(size))
    assert facts_in(tmp_path, "size") == [size] * size


@pytest.mark.mpi
@pytest.mark.mpich
def test_mpich_with_open_mpis_library_names_the_fix(tmp_path):
    script = [sys.executable, "-c", "import ascwfbp; ascwfbp.size()"]
    launcher = ["mpiexec.mpich", "-pmi-port", "-n", "2"]
    outcome = run([*launcher, *script], tmp_path, MPI4PY_MPIABI="openmpi")
    assert outcome.status not in (0, None), outcome.output
    assert "Open MPI, which mpi4py loads, sees no other" in outcome.output
    assert "set MPI4PY_MPIABI=mpich" in outcome.output


@pytest.mark.slow
@pytest.mark.horovod
@pytest.mark.mpi
def test_horovodrun_over_mpi_needs_neither_mpi4py_nor_an_import_of_horovod(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mpi4py'] = None")
    job = command("horovod-mpi", 2, RANKS / "averaging.py")
    outcome = run(job, tmp_path, PYTHONPATH=str(tmp_path))
    assert outcome.status == 0, outcome.output
    assert facts_in(tmp_path, "local_rank") == [0, 1]


@pytest.mark.horovod
@pytest.mark.mpi
def test_a_horovod_that_sees_one_rank_of_two_is_refused(tmp_path):
    job = command("mpirun", 2, RANKS / "lone_horovod.py")
    outcome = run(job, tmp_path, HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
    assert outcome.status == 0, outcome.output
    assert facts_in(tmp_path, "size") == [2, 2]
