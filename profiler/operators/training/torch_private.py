"""The private names of Inductor that gathering needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode


def graphs_for_inductor(model: torch.nn.Module, inputs: Sequence[Any]) -> list[fx.GraphModule]:
    """The forward and backward graphs of a model that returns its loss, as Inductor gets them."""
    from functorch.compile import make_boxed_func  # type: ignore[import-untyped]
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    graphs: list[fx.GraphModule] = []

    def keep(module: fx.GraphModule, *_: Any, **__: Any) -> Any:
        graphs.append(module)
        return make_boxed_func(module.forward)

    torch.compiler.reset()
    backend = functools.partial(compile_fx, inner_compile=keep)
    with config.patch(enable_autograd_cache=False):
        torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(*inputs).backward()
    return graphs


def compile_with_inductor(module: fx.GraphModule, backward: bool) -> Callable[[list[Any]], Any]:
    """The results keep their strides, as they must for the next region to take them."""
    from torch._inductor.compile_fx import compile_fx_inner, record_original_output_strides

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    (output,) = module.graph.find_nodes(op="output")
    output.meta["user_visible_output_idxs"] = list(range(len(output.all_input_nodes)))
    record_original_output_strides(module)
    values = [node.meta.get("val") for node in module.graph.nodes]
    mode = detect_fake_mode(values) or FakeTensorMode(allow_non_fake_inputs=True)
    with tracing(TracingContext(mode)), torch.no_grad():
        return compile_fx_inner(module, inputs, is_backward=backward)


@contextlib.contextmanager
def built_together() -> Iterator[None]:
    """Builds the C++ kernels of this context as it ends, in one run of the compiler.

    Alone, a kernel takes over a second to build, mostly for the header that all share.
    """
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    kernels: dict[str, tuple[int, list[str]]] = {}
    entry: Any = None

    def defer(types: list[str], source: str) -> Callable[..., None]:
        number, _ = kernels.setdefault(source, (len(kernels), types))
        return lambda *arguments: entry(number, arguments)

    with mock.patch.object(AsyncCompile, "cpp_pybinding", staticmethod(defer)):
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
    binding = {"call_entry_function": call.replace("{", "{{").replace("}", "}}")}
    builder: Any = type("Builder", (CppPythonBindingsCodeCache,), binding)
    entry = builder.load_pybinding(["int64_t", "tuple"], "\n".join(sources))
