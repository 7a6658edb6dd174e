"""Graphs built by hand, so that the planner is tested without torch."""

import math

from ascwfbp.solver.layout import graph as g
from ascwfbp.solver.layout.graph import Graph, Loop, Operand, Operator, Value


class Builder:
    def __init__(self, *shape):
        self.values = {"x": Value("x", shape, 4, g.INPUT, False)}
        self.operators = []

    def add(self, kind, sizes, inputs, shape, loops, flops=0.0, module="", saves=True):
        name = f"{kind}_{len(self.operators)}"
        self.values[name] = Value(name, shape)
        named = tuple(Loop(*pair) for pair in sizes.items())
        outputs, batch = (Operand(name, loops),), 0 if sizes else None
        self.operators.append(
            Operator(name, kind, named, inputs, outputs, flops, batch, saves, kind, module)
        )
        return name

    def parameter(self, name, *shape):
        self.values.setdefault(name, Value(name, shape, 4, g.PARAMETER))
        return name

    def linear(self, x, n, module, bias=False):
        m, k = self.values[x].shape
        inputs = [Operand(x, (0, 1)), Operand(self.parameter(f"{module}.weight", n, k), (2, 1))]
        inputs += [Operand(self.parameter(f"{module}.bias", n), (2,), True)] if bias else []
        sizes = {"m": m, "k": k, "n": n}
        return self.add(g.MATMUL, sizes, tuple(inputs), (m, n), (0, 2), 2 * m * k * n, module)

    def pointwise(self, *names, module="", kind="pointwise", parts=None):
        shape = self.values[names[0]].shape
        inputs = tuple(Operand(name, (0, 1)) for name in names)
        sizes = {"m": shape[0], "n": parts or shape[1]}
        return self.add(kind, sizes, inputs, shape, (0, 1), math.prod(shape), module)

    def norm(self, x, module=""):
        shape = self.values[x].shape
        inputs = (Operand(x, (0, None)),)
        return self.add("norm", {"m": shape[0]}, inputs, shape, (0, None), 0, module)

    def unknown(self, x):
        whole = (None, None)
        return self.add(g.UNKNOWN, {}, (Operand(x, whole),), self.values[x].shape, whole)

    def graph(self, *outputs):
        return Graph(tuple(self.values.values()), tuple(self.operators), outputs)


def mlp(batch, *widths, bias=False):
    build, x = Builder(batch, widths[0]), "x"
    for layer, width in enumerate(widths[1:]):
        x = build.linear(build.pointwise(x) if layer else x, width, f"fc{layer}", bias)
    return build.graph(x)


def transformer(tokens, width, layers, heads=4):
    build, x = Builder(tokens, width), "x"
    for layer in range(layers):
        at = f"blocks.{layer}"
        normed = build.norm(x, f"{at}.norm1")
        qkv = [build.linear(normed, width, f"{at}.{name}") for name in "qkv"]
        mixed = build.pointwise(*qkv, module=at, kind=g.ATTENTION, parts=heads)
        x = build.pointwise(x, build.linear(mixed, width, f"{at}.out"), module=at)
        wide = build.linear(build.norm(x, f"{at}.norm2"), 4 * width, f"{at}.up")
        down = build.linear(build.pointwise(wide, module=at), width, f"{at}.down")
        x = build.pointwise(x, down, module=at)
    return build.graph(x)
