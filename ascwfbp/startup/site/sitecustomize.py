"""Python runs this as it starts. It does not load torch, since the script may set up first."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _hook() -> None:
    import wrapt

    wrapt.register_post_import_hook("ascwfbp.startup.changes:apply", "torch")
    # Or torch would load, and so run that hook, in the middle of a module that the hook needs.
    wrapt.register_post_import_hook(lambda _: importlib.import_module("torch"), "ascwfbp")


def _run_the_hidden_one() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if importlib.util.find_spec("ascwfbp"):  # The job may start helpers under another Python.
        _hook()
    _run_the_hidden_one()
