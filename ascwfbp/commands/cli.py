"""The `ascwfbp` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from ascwfbp.base.checks import escaped
from ascwfbp.commands.processes import CommandError
from ascwfbp.compat.versions import OldTorchError

COMMANDS = {
    "compare": "time some steps of your own DDP job on torch's DDP and on ascwfbp",
    "plan": "plan a schedule for a model's layers and a network, and compare the strategies",
    "layout": "choose how to split a model's layers over many devices",
    "show": "say what a file of layers, all-reduce times or a schedule holds",
    "profile": "measure the network under a launcher, or a model's layers on one device",
    "estimator": "time fused regions on this machine, and train the estimator of their times",
    "doctor": "check torch, Horovod, MPI, NCCL and the interface; with --gpu, training on a GPU",
    "testbed": "run a command under horovodrun on rate-limited hosts on this machine",
    "install-horovod": "build and install Horovod for the installed torch",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # It may quote a file's name.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="ascwfbp")
    commands = parser.add_subparsers(dest="tool", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # Only the chosen command is imported.
            tool = importlib.import_module(f"ascwfbp.commands.{name.replace('-', '_')}.command")
            tool.configure(command)
    args = parser.parse_args(arguments)
    try:
        return int(tool.run(args))
    except BrokenPipeError:
        sys.stdout = None  # The reader has gone, so the flush at exit would fail too.
        return 141
    except (CommandError, OldTorchError, ValueError, OSError) as error:
        lines = f"ascwfbp {args.tool}: {error}".expandtabs().split("\n")
        print("\n".join(map(escaped, lines)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
