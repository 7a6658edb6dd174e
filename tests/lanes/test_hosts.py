"""Jobs on several hosts, each in namespaces of its own."""

import os
import re
import shlex
import sys

import pytest
from launching import RANKS, ROOT, facts_in, mpich_variables, run
from networks import NETWORKS

from ascwfbp.commands.processes import CommandError
from ascwfbp.commands.testbed import command as testbed


@pytest.fixture(scope="module")
def privately():
    """Runs a script as the first process of private namespaces, without this machine's hints."""
    try:
        unshare = testbed.unshare_command()
    except CommandError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))

    def start(folder, script, *arguments, **variables):
        hints = ("HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        unset = ["env", *(f"--unset={hint}" for hint in hints)]
        command = [*unset, *unshare, sys.executable, str(RANKS / script), *arguments]
        return run(command, folder, 200, PATH=testbed.search_path(), **variables)

    return start


@pytest.fixture
def ssh(tmp_path):
    """What an MPI launcher calls to reach a host."""
    path = tmp_path / "ssh"
    enter = shlex.join([sys.executable, str(ROOT / "tests" / "hosts.py")])
    path.write_text(f'#!/bin/sh\nexec {enter} "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def jobs(privately, tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    return folder, privately(folder, "on_networks.py", *NETWORKS)


@pytest.mark.parametrize("name", NETWORKS)
def test_ranks_average_over_the_network_that_joins_them(jobs, name):
    folder, outcome = jobs
    network = NETWORKS[name]
    errors = [path.read_text() for path in (folder / name).glob("error.*")]
    if network.error:
        assert len(errors) == 2, outcome.output
        assert all(re.search(f"CommunicationError: .*{network.error}", e) for e in errors), errors
        return
    assert not errors, errors[0]
    pairs = zip(network.hosts, network.addresses, strict=True)
    expected = [[address] for host, address in pairs for _ in range(host.ranks)]
    assert facts_in(folder / name, "listens") == expected, outcome.output[-6000:]


@pytest.mark.parametrize("rendezvous", ["c10d", "static"])
@pytest.mark.slow
def test_torchrun_restarts_ranks_that_had_connected_unequally_often(
    privately, tmp_path, rendezvous
):
    options = f"--nnodes=2 --max-restarts=3 --rdzv-backend={rendezvous} --rdzv-endpoint=host0:29400"
    script = shlex.quote(str(RANKS / "restarting.py"))
    commands = [f"torchrun {options} --node-rank={node} {script}" for node in range(2)]
    outcome = privately(tmp_path, "on_two_hosts.py", *commands)
    assert outcome.status == 0, outcome.output[-8000:]
    assert facts_in(tmp_path, "listens") == [["10.0.0.1"], ["10.0.0.2"]]
    first, second = facts_in(tmp_path, "restarts")
    assert first != second


@pytest.mark.slow
def test_torchrun_on_hosts_without_ipv4(privately, tmp_path):
    options = "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=[fd00::1]:29400"
    command = shlex.join(["torchrun", *options.split(), str(RANKS / "averaging.py")])
    outcome = privately(tmp_path, "on_two_hosts.py", command, command, TEST_NETWORK="ipv6-only")
    assert outcome.status == 0, outcome.output[-8000:]
    assert facts_in(tmp_path, "listens") == [["fd00::1"], ["fd00::2"]]


@pytest.mark.mpich
def test_mpich_gives_no_size_and_starts_one_rank_on_each_host(privately, tmp_path, ssh):
    launcher = ["mpiexec.mpich", "-pmi-port", "-launcher-exec", ssh, "-hosts", "host0,host1"]
    command = shlex.join([*launcher, "-n", "2", sys.executable, str(RANKS / "averaging.py")])
    network = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eno1,enp3s0"}
    outcome = privately(
        tmp_path, "on_two_hosts.py", command, **mpich_variables(tmp_path), **network
    )
    assert outcome.status == 0, outcome.output
    assert facts_in(tmp_path, "listens") == [["10.0.0.1"], ["10.0.0.2"]]
    assert facts_in(tmp_path, "local_rank") == [0, 0]


@pytest.mark.mpi
@pytest.mark.slow
def test_open_mpi_on_hosts_whose_interfaces_differ(privately, tmp_path, ssh):
    launcher = ["mpirun", "--bind-to", "none", "-H", "host0:2,host1:1", "-np", "3"]
    command = shlex.join([*launcher, sys.executable, str(RANKS / "averaging.py")])
    settings = {"plm_rsh_agent": ssh, "btl": "tcp,self", "pml": "ob1"}
    settings |= {f"{part}_tcp_if_include": "10.0.0.0/24" for part in ("oob", "btl")}
    variables = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    outcome = privately(tmp_path, "on_two_hosts.py", command, **variables)
    assert outcome.status == 0, outcome.output
    assert facts_in(tmp_path, "listens") == [["10.0.0.1"], ["10.0.0.1"], ["10.0.0.2"]]
    assert facts_in(tmp_path, "local_rank") == [0, 1, 0]
