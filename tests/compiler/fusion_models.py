"""Tiny models of three kinds, and ways to see which regions ran."""

import contextlib
from random import Random
from unittest import mock

import torch
from torch import nn

from ascwfbp.compiler import torch_private
from ascwfbp.compiler.choice import Cut
from ascwfbp.solver.fusion.moves import MOVES

WIDTH = 8


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.block(x.view(-1, 4, WIDTH)).view(x.shape)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.third = nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1, bias=False)

    def forward(self, x):
        hidden = self.first(x.view(-1, 2, 4, WIDTH // 2)).relu()
        return self.third(self.norm(self.second(hidden)) + hidden).reshape(x.shape)


class Pointwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.gains = nn.ParameterList(torch.rand(WIDTH) for _ in range(2))

    def forward(self, x):
        for layer, gain in zip(self.layers, self.gains, strict=True):
            value, gate = layer(x).chunk(2, -1)
            x = x + gain * value.tanh() * gate.sigmoid() / (1 + value * value)
        return x


def mlp(*between):
    layers = [(nn.Linear(WIDTH, WIDTH), nn.Tanh(), *between) for _ in range(3)]
    return nn.Sequential(*(nn.Sequential(*layer) for layer in layers))


@contextlib.contextmanager
def without_inductor(fails=lambda options: False):
    """Graphs are traced and cut as ever, but run operator by operator. Yields a log of calls."""
    calls = []

    def compile_pass(module, inputs, **options):
        if fails(options):
            raise OSError("no C++ compiler")
        module = torch_private.portable_copy(module)
        kind = "backward" if options.get("is_backward") else "forward"
        kind = kind if "graph_id" in options else "region"
        return torch_private.boxed(lambda arguments: calls.append(kind) or module(*arguments))

    with mock.patch.object(torch_private, "compile_pass", compile_pass):
        yield calls


def cut_at_random(model, seed, moves=60):
    """Do as an optimizer would, with a random candidate that recomputes something if it can."""
    backend, random, cuts = model.forward.backend, Random(seed), []
    backend.start_profile({id(p): name for name, p in model.named_parameters()})
    for compiled in filter(lambda one: one.backward, backend.graphs):
        graph = compiled.backward.graph(compiled.names())
        candidate = graph.in_stages(graph.set_of([n.name]) for n in graph.nodes if n.gradients)
        for move in range(20 * moves):
            if move >= moves and candidate.recomputed:
                break
            changed = random.choice(MOVES)(graph, candidate, random)
            candidate = changed if len(changed.regions) > 2 else candidate
        cuts.append(Cut.of(compiled.backward.digest(compiled.names()), graph, candidate))
    backend.cuts = cuts
    for compiled in backend.graphs:
        list(compiled.cut())
    return cuts


def inductor_calls_and_gradients(model, backward):
    """The events of a backward pass in order: "call" for compiled code, or a gradient's name."""
    from torch._inductor.output_code import CompiledFxGraph

    events, run = [], CompiledFxGraph.__call__

    def call(graph, inputs):
        events.append("call")
        return run(graph, inputs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(CompiledFxGraph, "__call__", call))
        for name, parameter in model.named_parameters():
            hook = parameter.register_post_accumulate_grad_hook(lambda _, n=name: events.append(n))
            stack.callback(hook.remove)
        backward()
    return events
