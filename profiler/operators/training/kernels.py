"""Builds many of Inductor's C++ kernels in one run of the compiler.

Alone, a kernel takes over a second to build, and most of that goes on the header that all share.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ascwfbp.profiler.operators.torch_private import build_cpp, divert_cpp_kernels


@contextlib.contextmanager
def built_together() -> Iterator[None]:
    """What Inductor compiles inside this context can be called once the context has ended."""
    kernels: dict[str, tuple[int, list[str]]] = {}
    entry: Any = None

    def defer(types: list[str], source: str) -> Callable[..., None]:
        number, _ = kernels.setdefault(source, (len(kernels), types))
        return lambda *arguments: entry(number, arguments)

    with divert_cpp_kernels(defer):
        yield
    if not kernels:
        return
    sources, cases = [], []
    for source, (number, types) in kernels.items():
        sources.append(source.replace(" kernel(", f" kernel_{number}(", 1))
        arguments = ", ".join(
            f"parse_arg<{kind.replace('const ', '')}>(given, {n})" for n, kind in enumerate(types)
        )
        cases.append(f"case {number}: kernel_{number}({arguments}); break;")
    call = (
        "PyObject* given = PyTuple_GET_ITEM(args, 1);"
        f"switch (parse_arg<int64_t>(args, 0)) {{ {' '.join(cases)} }} Py_RETURN_NONE;"
    )
    entry = build_cpp(["int64_t", "tuple"], "\n".join(sources), call)
