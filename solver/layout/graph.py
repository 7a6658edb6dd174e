"""A model's forward pass as the planner sees it: tensors, and operators as nests of loops."""

from __future__ import annotations

import copy
import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property

INPUT, PARAMETER, CONSTANT, ACTIVATION = "input", "parameter", "constant", "activation"
MATMUL, CONVOLUTION, ATTENTION, EMBEDDING = "matmul", "convolution", "attention", "embedding"
VIEW, UNKNOWN = "view", "unknown"
HEAVY = (MATMUL, CONVOLUTION, ATTENTION)


@dataclass(frozen=True)
class Value:
    """A tensor. A tied parameter is one value, and a buffer is a constant."""

    name: str
    shape: tuple[int, ...]
    element_bytes: int = 4
    role: str = ACTIVATION
    needs_grad: bool = True

    @cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True)
class Loop:
    """A range of indices that devices can share, in any number of parts that divides `size`."""

    name: str
    size: int


@dataclass(frozen=True)
class Operand:
    """`loops` has an entry for each dimension: the index of the loop that runs along it, or None.

    The loop is the dimension's outermost factor, as heads are of a hidden size. `once` marks a
    term that is added once to a sum over the loops that the output lacks: a bias.
    """

    value: str
    loops: tuple[int | None, ...]
    once: bool = False


@dataclass(frozen=True)
class Operator:
    """An output that lacks a loop is a sum over it. With no loops, an operator is replicated.

    `kind` is one of this module's names, or any other word for a light operator. A view costs
    nothing. `flops` are those of forward, `batch` is the index of the loop over samples, and
    `saves` says whether backward keeps the inputs.
    """

    name: str
    kind: str
    loops: tuple[Loop, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    flops: float = 0.0
    batch: int | None = None
    saves: bool = True
    target: str = ""
    module: str = ""

    @property
    def known(self) -> bool:
        return self.kind != UNKNOWN

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    def sums_over(self, loop: int) -> bool:
        return any(loop not in output.loops for output in self.outputs)


@dataclass(frozen=True)
class Graph:
    """`operators` are in the order they run, and `outputs` name what the model returns.

    The rest is for plans that run the model's own modules. `blocks` are those that alone read
    their parameters. `mixer` and `custom` name an operator, torch's or not, that may make one
    sample's result depend on another. `checkpoints` says that the model recomputes by itself.
    """

    values: tuple[Value, ...]
    operators: tuple[Operator, ...]
    outputs: tuple[str, ...]
    blocks: tuple[str, ...] = ()
    mixer: str = ""
    custom: str = ""
    checkpoints: bool = False
    repeats_safely: bool = True

    def __post_init__(self) -> None:
        ready = {value.name for value in self.values if value.role != ACTIVATION}
        for operator in self.operators:
            for operand in operator.operands:
                self._check(operator, operand)
            if early := [each.value for each in operator.inputs if each.value not in ready]:
                raise ValueError(f"{operator.name} reads {early[0]} before it is made")
            ready.update(each.value for each in operator.outputs)
        if missing := [name for name in self.outputs if name not in ready]:
            raise ValueError(f"nothing makes the output {missing[0]}")

    def _check(self, operator: Operator, operand: Operand) -> None:
        value = self.named.get(operand.value)
        if value is None or len(value.shape) != len(operand.loops):
            raise ValueError(f"{operator.name} needs a value {operand.value} of its operand's rank")
        loops = [loop for loop in operand.loops if loop is not None]
        if len(set(loops)) < len(loops) or any(
            loop is not None and size % max(operator.loops[loop].size, 1)
            for size, loop in zip(value.shape, operand.loops, strict=True)
        ):
            raise ValueError(f"the loops of {operator.name} do not fit {value.name} {value.shape}")

    def mixed_by(self, split_batch: bool) -> str:
        """Where each rank has a batch of its own, a custom operator gets that, as under DDP."""
        return self.mixer or ("" if split_batch else self.custom)

    def runs_apart(self, devices: int, split_batch: bool) -> bool:
        """Whether each device can run the model's own modules on its share of the samples."""
        return not (self.mixed_by(split_batch) or self.batch_size % devices)

    def needs_own_modules(self, devices: int, split_batch: bool) -> bool:
        """Whether they can run, and a program would drop checkpoints or refuse lengths."""
        needs = self.checkpoints or (split_batch and self.takes_tokens)
        return needs and bool(self.blocks) and self.runs_apart(devices, split_batch)

    def block_of(self, path: str) -> str:
        """The block that holds a module or a parameter, if one does."""
        while path and path not in self.blocks:
            path = path.rpartition(".")[0]
        return path

    @cached_property
    def named(self) -> dict[str, Value]:
        return {value.name: value for value in self.values}

    @cached_property
    def parameters(self) -> tuple[Value, ...]:
        return tuple(value for value in self.values if value.role == PARAMETER)

    @cached_property
    def from_inputs(self) -> frozenset[str]:
        """The values that depend on the model's inputs, unlike a transposed weight."""
        found = {value.name for value in self.values if value.role == INPUT}
        for operator in self.operators:
            if any(each.value in found for each in operator.inputs):
                found.update(each.value for each in operator.outputs)
        return frozenset(found)

    @cached_property
    def batch_dimensions(self) -> dict[str, int]:
        """For each value that has one, the dimension whose outermost factor is the batch."""
        return {
            operand.value: operand.loops.index(operator.batch)
            for operator in self.operators
            for operand in operator.operands
            if operator.batch is not None and operator.batch in operand.loops
        }

    @cached_property
    def batch_size(self) -> int:
        """The most parts that the batch can be cut into: 1 if no operator has a batch loop."""
        sizes = [op.loops[op.batch].size for op in self.operators if op.batch is not None]
        return math.gcd(*sizes) or 1

    @cached_property
    def widest(self) -> int | None:
        """The position of the last operator whose result has the largest gradient."""
        sizes = [
            (sum(v.bytes * v.needs_grad for v in (self.named[e.value] for e in op.outputs)), at)
            for at, op in enumerate(self.operators)
            if op.kind != VIEW
        ]
        return max(sizes, default=(0, None))[1]

    @cached_property
    def takes_tokens(self) -> bool:
        lookups = (op.inputs[1].value for op in self.operators if op.kind == EMBEDDING)
        return any(name in self.from_inputs and len(self.named[name].shape) > 1 for name in lookups)

    @cached_property
    def touched_shares(self) -> dict[str, float]:
        """For each table that is only looked up, the most of its rows that a step can touch."""
        shares: dict[str, float] = {}
        for op in self.operators:
            for at, value in enumerate(self.named[each.value] for each in op.inputs):
                if value.role == PARAMETER:
                    is_table = op.kind == EMBEDDING and at == 0
                    rows = math.prod(self.named[op.inputs[1].value].shape) if is_table else math.inf
                    share = shares.get(value.name, 0.0) + rows / max((*value.shape, 1)[0], 1)
                    shares[value.name] = min(share, 1.0)
        return shares

    def with_whole_tables(self) -> Graph:
        """The same, priced as a job sends it before it has counted its tables' rows."""
        graph = copy.copy(self)
        vars(graph)["touched_shares"] = {}
        return graph

    @cached_property
    def fingerprint(self) -> str:
        """Of the operators and the parameters' shapes, so a plan outlives a change of batch."""
        operators = [(op.name, [each.value for each in op.inputs]) for op in self.operators]
        parameters = [(value.name, tuple(value.shape)) for value in self.parameters]
        return hashlib.sha256(repr((operators, parameters)).encode()).hexdigest()[:16]

    def micro_batch(self, count: int) -> Graph:
        """The graph of one of `count` equal parts of the batch."""
        if count == 1:
            return self
        if self.batch_size % count:
            raise ValueError(f"a batch of {self.batch_size} has no {count} equal micro-batches")
        dimensions = self.batch_dimensions

        def value_part(value: Value) -> Value:
            at = dimensions.get(value.name)
            shape = (size // count if d == at else size for d, size in enumerate(value.shape))
            return replace(value, shape=tuple(shape))

        def operator_part(operator: Operator) -> Operator:
            cut = {e.loops[dimensions[e.value]] for e in operator.operands if e.value in dimensions}
            loops = (
                replace(loop, size=loop.size // math.gcd(loop.size, count)) if i in cut else loop
                for i, loop in enumerate(operator.loops)
            )
            flops = operator.flops / (count if cut else 1)
            return replace(operator, loops=tuple(loops), flops=flops)

        values, operators = map(value_part, self.values), map(operator_part, self.operators)
        return Graph(tuple(values), tuple(operators), self.outputs)
