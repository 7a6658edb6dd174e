"""What the estimators need of a graph whatever the region, as arrays that are made once."""

from __future__ import annotations

import math
import weakref

import numpy as np

from ascwfbp.profiler.operators.records import KINDS, Machine, Operand, Operator, OperatorGraph

# The operators that the attention network knows by name. It knows the rest by their kind.
NAMES = (  # noqa: SIM905
    "? add sub mul div neg where convert_element_type relu abs sign pow sqrt rsqrt reciprocal "
    "clamp_min clamp_max le lt gt ge eq ne exp log log1p tanh sigmoid erf sin cos expm1 sum mean "
    "amax var_mean clone cat full iota embedding gather index_put scatter inductor_random "
    "inductor_seeds avg_pool2d avg_pool2d_backward mm addmm bmm convolution convolution_backward"
).split()
_NUMBERS = {name: number for number, name in enumerate(NAMES)}

FUSED, AFTER_REDUCTION, APART = range(3)  # How an operator can get a result from another.
TRAITS = len(KINDS) + 12


class Table:
    """Rows are positions in the graph. One more row, the last, stands for all of its inputs."""

    def __init__(self, graph: OperatorGraph) -> None:
        operators, positions = graph.operators, graph.positions
        self.inputs = len(operators)
        self.maker = np.array([positions.get(graph.makers[o.name], -1) for o in operators], int)
        self.works = np.array([o.kind != "view" for o in operators] + [False])
        self.fusible = np.array([o.fusible for o in operators] + [False])
        self.opaque = np.array([o.kind == "other" for o in operators], bool)
        self.reduces = np.array([o.kind == "reduction" for o in operators] + [False])
        self.mask = np.array([_is_mask(o) for o in operators], bool)
        self.seconds = np.array([o.seconds for o in operators], float)
        self.bytes = np.array([o.bytes for o in operators], float)
        self.flops = np.array([o.flops for o in operators], float)
        self.name = np.array([_NUMBERS.get(_short(o.target), 0) for o in operators], int)
        traits = [_traits(o, graph.machine) for o in operators]
        self.traits = np.array(traits, np.float32).reshape(-1, TRAITS)
        reads = np.array(_reads(graph), np.int64).reshape(-1, 7).T.copy()
        self.reader, self.source, self.read_maker, self.way = reads[:4]
        self.load, self.read_bytes, self.reads_mask = reads[4:]


_TABLES: weakref.WeakKeyDictionary[OperatorGraph, Table] = weakref.WeakKeyDictionary()


def table_of(graph: OperatorGraph) -> Table:
    if graph not in _TABLES:
        _TABLES[graph] = Table(graph)
    return _TABLES[graph]


def _short(target: str) -> str:
    return target.split(".")[1] if "." in target else target


def _is_mask(tensor: Operator | Operand) -> bool:
    return tensor.bytes == math.prod(tensor.shape)


def _traits(operator: Operator, machine: Machine) -> list[float]:
    """Times appear only as ratios to the machine's own yardsticks."""
    reads = operator.reads
    read = sum(operand.bytes for operand in reads)
    widest = max((operand.shape for operand in reads), key=math.prod, default=operator.shape)
    elements = max(math.prod(operator.shape), 1)
    streaming = (read + operator.bytes) * machine.seconds_per_byte / machine.launch_seconds
    launches = operator.seconds / machine.launch_seconds
    return [
        *(operator.kind == kind for kind in KINDS),
        math.log((1 + launches) / (1 + streaming)),
        math.log1p(streaming),
        math.log1p(launches),
        math.log((1 + read) / (1 + operator.bytes)),
        math.log1p(operator.bytes / elements),
        math.log1p(widest[-1] if widest else 1),
        sum(operand.bytes for operand in reads if not operand.dense) / (1 + read),
        sum(operand.bytes < elements for operand in reads),
        min(len(reads), 3),
        len(widest),
        widest[-1:] == operator.shape[-1:],
        widest[:1] == operator.shape[:1],
    ]


def _reads(graph: OperatorGraph) -> list[tuple[int, ...]]:
    """For each operand: its reader, source, maker and way, shared load, bytes, and if it is a mask.

    Two operators cannot share a loop if a library call lies on any path between them. Sets of
    ancestors are the bits of integers.
    """
    positions = graph.positions
    above = [0] * len(positions)
    above_call, above_reduction, stages = above.copy(), above.copy(), above.copy()
    loads: dict[tuple[str, int], int] = {}
    rows: list[tuple[int, ...]] = []
    for reader, operator in enumerate(graph.operators):
        if operator.kind == "view":
            continue
        operands = {operand.source: operand for operand in operator.reads}
        makers = [positions.get(graph.makers.get(source, source), -1) for source in operands]
        for maker in (maker for maker in makers if maker >= 0):
            reach = above[maker] | 1 << maker
            made = graph.operators[maker]
            call = not made.fusible and made.kind != "view"
            above[reader] |= reach
            above_call[reader] |= reach if call else above_call[maker]
            above_reduction[reader] |= reach if made.kind == "reduction" else above_reduction[maker]
            stages[reader] = max(stages[reader], stages[maker] + call)
        for (source, operand), maker in zip(operands.items(), makers, strict=True):
            if maker < 0 or not operator.fusible or above_call[reader] >> maker & 1:
                way = APART
            else:
                way = AFTER_REDUCTION if above_reduction[reader] >> maker & 1 else FUSED
            load = loads.setdefault(
                (source, stages[reader] if operator.fusible else -1), len(loads)
            )
            size = min(operand.bytes, operator.bytes) if operator.kind == "index" else operand.bytes
            rows.append(
                (reader, positions.get(source, -1), maker, way, load, size, _is_mask(operand))
            )
    return rows
