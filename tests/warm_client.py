"""Usage: warm_client.py FOLDER ROLE ARGUMENTS... Stands for `python ARGUMENTS...`.

A launcher starts this, and a fork of warm_server.py does the work, with this process's variables,
streams, signals and fate. That spares each rank the seconds in which torch loads.
"""

import contextlib
import json
import os
import signal
import socket
import sys

folder, role, *arguments = sys.argv[1:]
with open(f"{folder}/variables.json") as file:
    read_at_start = json.load(file)
if role == "rank" and any(os.environ.get(name) != read_at_start[name] for name in read_at_start):
    os.execv(sys.executable, [sys.executable, *arguments])

# Forks of one server would share its hashes and addresses, and so the order of every set.
numbers = (os.environ.get(name) for name in ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK"))
server = socket.socket(socket.AF_UNIX)
server.connect(f"{folder}/{int(next(filter(None, numbers), 0)) % 2}")
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
answers = server.makefile()
worker = int(answers.readline())


def pass_on(number, _):
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, number)


for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
    signal.signal(number, pass_on)
if (status := int(answers.readline())) < 0:
    with contextlib.suppress(OSError):  # SIGKILL has no handler to take away.
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
