"""Usage: warm_server.py FD. Forks a Python that has torch loaded, for each warm_client.py.

It loads nothing of ours, and ends when its standard input closes.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import types

import psutil
import torch

LOADED = ("torch._dynamo", "torch.distributed.run", "scipy.optimize", "pytest")


def next_client(listener):
    """Returns in a new process for each client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()
    os._exit(0)


def look_after(worker, client):
    """Tells the client how the worker ended. If the client goes first, so does the worker."""
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % worker)
    process = psutil.Process(worker)
    while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        if select.select([client], [], [], 0.05)[0]:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
    with contextlib.suppress(OSError):
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def become(client):
    """Returns the client's arguments, in the process that is to run them."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    with client.makefile() as request:
        arguments, folder, variables = json.loads(request.readline())
    if worker := os.fork():
        look_after(worker, client)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    torch.default_generator.seed()
    return arguments


for name in LOADED:
    importlib.import_module(name)
gc.freeze()
sys.argv = become(next_client(socket.socket(fileno=int(sys.argv[1]))))
server, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
if sys.argv[0] == "-m":
    sys.path[0], sys.argv = os.getcwd(), sys.argv[1:]
    runpy._run_module_as_main(sys.argv[0])
else:  # Unlike `run_path`, this leaves the script's objects for Python's exit to drop.
    script = sys.modules["__main__"]
    script.__file__, sys.path[0] = sys.argv[0], os.path.dirname(sys.argv[0])
    with open(script.__file__) as source:
        code = compile(source.read(), script.__file__, "exec")
    exec(code, vars(script))
