"""The private torch names that this package uses. Only training needs those of Inductor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Operators run as they are written, even when called from inside torch.compile."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        tracing(None),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def fake_mode(inputs: Sequence[Any]) -> FakeTensorMode:
    return detect_fake_mode(inputs) or FakeTensorMode(allow_non_fake_inputs=True)


def example_of(number: Any) -> Any:
    """A symbolic number's value in the example, without a guard. 1 if it depends on the data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    hint = number.node.hint
    return number.node.pytype(1 if hint is None else hint)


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
    mode = fake_mode([node.meta.get("val") for node in module.graph.nodes])
    with tracing(TracingContext(mode)), torch.no_grad():
        return compile_fx_inner(module, inputs, is_backward=backward)


def divert_cpp_kernels(build: Callable[[list[str], str], Any]) -> Any:
    """A context in which `build` gets each C++ kernel's argument types and source."""
    from torch._inductor.async_compile import AsyncCompile

    return mock.patch.object(AsyncCompile, "cpp_pybinding", staticmethod(build))


def build_cpp(types: Sequence[str], source: str, call: str | None = None) -> Any:
    """Build as Inductor does. `call` replaces the body of its Python binding."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    body = (
        {} if call is None else {"call_entry_function": call.replace("{", "{{").replace("}", "}}")}
    )
    builder: Any = type("Builder", (CppPythonBindingsCodeCache,), body)
    return builder.load_pybinding(types, source)
