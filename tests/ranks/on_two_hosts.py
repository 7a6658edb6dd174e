"""Usage: on_two_hosts.py COMMAND... Runs the first on host0, and the second, if any, on host1.

TEST_NETWORK may name the hosts' network, from networks.py.
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import hosts
from networks import NETWORKS

# Host 0's default route leads to no other host.
UNLIKE = [
    hosts.Host(
        {"eno1": "lan 10.0.0.1/24", "wlan0": "home 192.168.1.5/24"},
        names := ("10.0.0.1 host0", "10.0.0.2 host1"),
        ("route add default via 192.168.1.1",),
    ),
    hosts.Host({"enp3s0": "lan 10.0.0.2/24"}, names),
]
network = os.environ.get("TEST_NETWORK")
hosts.build(NETWORKS[network].hosts if network else UNLIKE)
started = [
    subprocess.Popen([sys.executable, hosts.__file__, f"host{index}", command])
    for index, command in enumerate(sys.argv[1:])
]
sys.exit(any([process.wait(300) for process in started]))
