"""Runs an unmodified script with ascwfbp's DistributedDataParallel in place of torch's."""

from __future__ import annotations

import argparse
import os
import sys

from ascwfbp import startup
from ascwfbp.base.checks import escaped
from ascwfbp.startup.flags import add_flags, options_of

EXAMPLE = "`torchrun --nproc-per-node 2 -m ascwfbp.run train.py`"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m ascwfbp.run",
        "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS ...]",
        __doc__,
        allow_abbrev=False,
    )
    add_flags(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    script = args.script[args.script[:1] == ["--"] :]
    if not (args.module or script):
        parser.error(f"give a script, as in {EXAMPLE}")
    if not args.module and not os.path.exists(script[0]):
        fix = f"For a module, give -m and its name. A launcher comes first, as in {EXAMPLE}"
        parser.error(escaped(f"{script[0]} was not found. {fix}"))
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("under -E, -I or -S the script would run on torch's DDP. Leave that flag out")
    if "probe" in startup.request():
        parser.error("`ascwfbp compare` does this itself. Give it the flags, and the plain command")
    try:
        options = options_of(args)
    except (ValueError, OSError) as error:
        parser.error(escaped(str(error)))
    environment = startup.environment(options=options, script=os.getpid())
    python = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    python = python[:-1] if python[-1:] == ["-m"] else []
    job = ["-m", *args.module, *args.script] if args.module else script
    os.execve(sys.executable, [sys.executable, *python, *job], environment)


if __name__ == "__main__":
    main()
