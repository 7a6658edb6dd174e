"""Skips the tests of a feature that this torch is too old for, before they import what it lacks."""

from pathlib import Path

import pytest

from ascwfbp import compiler
from ascwfbp.compat.versions import torch_is_at_least
from ascwfbp.profiler import graph

LEAST_TORCH = {
    "tests/compiler/*.py": compiler.LEAST_TORCH,
    "tests/profiler/test_estimator*.py": compiler.LEAST_TORCH,
    "tests/commands/test_layout_command.py": graph.LEAST_TORCH,
    "tests/profiler/test_capture.py": graph.LEAST_TORCH,
    "tests/profiler/test_samples.py": graph.LEAST_TORCH,
    "tests/profiler/test_python_state.py": graph.LEAST_TORCH,
    "tests/parallel/*.py": graph.LEAST_TORCH,
}


def _lacking(path: Path):
    needs = (least for pattern, least in LEAST_TORCH.items() if path.match(pattern))
    return next((least for least in needs if not torch_is_at_least(least)), None)


class Skipped(pytest.Module):
    def collect(self):
        pytest.skip(f"needs torch {_lacking(self.path)} or later", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return Skipped.from_parent(parent, path=module_path) if _lacking(module_path) else None
