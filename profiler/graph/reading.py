"""Reads an exported program into straight-line code."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind
from torch.multiprocessing.reductions import StorageWeakRef

from ascwfbp.profiler.graph.calls import Call, Code, Ref
from ascwfbp.profiler.graph.lengths import SYMBOLIC, Valuer
from ascwfbp.profiler.graph.slots import Slot
from ascwfbp.profiler.graph.tracing import PREFIX, CaptureError

CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range")


def read_program(
    program: torch.export.ExportedProgram, slots: Sequence[Slot], value: Valuer | None = None
) -> Code:
    """With no `value`, the trace has no free lengths."""
    code = Code()
    state: dict[str | None, Ref] = {}
    for slot in slots:
        code.state.append(_ref(slot.name, slot.get()))
        state.update(dict.fromkeys((PREFIX + name for name in slot.names), code.state[-1]))
    arguments = []
    for spec, node in zip(program.graph_signature.input_specs, program.graph.nodes, strict=False):
        if spec.kind == InputKind.USER_INPUT:
            code.inputs.append(ref := _ref(f"input {len(code.inputs)}", node.meta["val"], value))
        elif spec.target in state:
            ref = state[spec.target]
        else:
            ref = _ref(f"constant {len(code.constants)}", node.meta["val"])
            code.constants[ref] = _constant(program, str(spec.target))
        arguments.append(ref)
    reader = _Reader({ref.name for ref in code.state}, value)
    code.outputs = list(reader.read(program.graph_module, arguments, {}))
    code.calls = reader.calls
    return code


class _Reader:
    def __init__(self, taken: set[str], value: Valuer | None) -> None:
        self.calls: list[Call] = []
        self._taken, self._value = taken, value
        self._counts: Counter[tuple[str, str]] = Counter()

    def read(self, module: fx.GraphModule, arguments: Sequence[Any], mode: dict[str, Any]) -> Any:
        found: dict[fx.Node, Any] = {}
        rest = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
            target = getattr(node.target, "__name__", "")
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                found[node] = next(rest)
            elif node.op == "get_attr":
                found[node] = getattr(module, node.target)
            elif node.target is operator.getitem:
                found[node] = args[0][args[1]]
            elif target == "wrap_with_set_grad_enabled":
                found[node] = self.read(args[1], args[2:], {**mode, "no_grad": not args[0]})
            elif target == "wrap_with_autocast":
                found[node] = self.read(args[4], args[5:], {**mode, "autocast": args[:4]})
            elif self._value and type(node.meta.get("val")) in SYMBOLIC:
                found[node] = self._value(node.meta["val"])
            elif not target.startswith(CHECKS):
                found[node] = self._add(node, args, kwargs, mode)

    def _add(
        self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], mode: dict[str, Any]
    ) -> Any:
        name, value, within = node.name, node.meta.get("val"), _module_paths(node)
        module = within[-1] if within else ""
        function: Any = node.target
        ref = partial(_ref, valuer=self._value, module=module)
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        if several := isinstance(value, tuple | list):
            outputs = tuple(ref(f"{name}[{i}]", item) for i, item in enumerate(value))
        else:
            outputs = () if value is None else (ref(name, value),)
        place = (module, function.__name__)
        self._counts[place] += 1
        key = (*place, self._counts[place])
        is_view = bool(outputs) and _is_view(node)
        call = Call(name, function, args, kwargs, outputs, module, several, is_view, **mode)
        self.calls.append(replace(call, key=key, within=within))
        return outputs if several else next(iter(outputs), None)


def _is_view(node: fx.Node) -> bool:
    """Whether `reshape` or `to` makes a copy shows only in the traced tensors."""
    source, result = next(iter(node.all_input_nodes), None), node.meta["val"]
    tensors: tuple[Any, Any] = (
        source and source.meta.get("val"),
        result[0] if type(result) in (list, tuple) else result,
    )
    if not all(isinstance(each, torch.Tensor) and not each.is_sparse for each in tensors):
        return False
    return len({StorageWeakRef(each.untyped_storage()) for each in tensors}) == 1


def _ref(name: str, value: Any, valuer: Valuer | None = None, module: str = "") -> Ref:
    shape = [valuer(size) if valuer else size for size in getattr(value, "shape", [None])]
    if not all(isinstance(length, int) for length in shape):
        raise CaptureError(
            f"In {module or 'the model'}, the result of {name!r} is a number or has a shape that "
            "depends on a tensor's values, so no layout can be planned. Use masks, or move that "
            "part out of the model."
        )
    return Ref(name, tuple(shape), value.dtype)


def _constant(program: torch.export.ExportedProgram, target: str) -> torch.Tensor:
    tensor = program.constants.get(target)
    if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
        raise CaptureError(
            f"The model uses {target.removeprefix(PREFIX)!r}, which is neither a constant tensor "
            "nor registered. Make it an nn.Parameter of one of the model's modules."
        )
    return tensor


def _module_paths(node: fx.Node) -> tuple[str, ...]:
    paths = (str(path) for path, _ in node.meta.get("nn_module_stack", {}).values())
    return tuple(path.removeprefix(PREFIX[:-1]).lstrip(".") for path in paths)
