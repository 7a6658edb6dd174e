"""Seeded random programs and schedules, beside the same steps on whole tensors in one process."""

import contextlib
import random
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from ascwfbp import program as pg

UNARY = [
    torch.tanh,
    torch.sigmoid,
    F.gelu,
    lambda x: 0.5 - 2 * x,
    lambda x: torch.relu(x + 0.1),
    lambda x: x.transpose(0, -1),
    lambda x: x.softmax(-1),
    lambda x: torch.log_softmax(x, 0),
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x: x / (1 + x.norm()),
    lambda x: x - x.mean(0, keepdim=True),
    lambda x: x * x.sum(-1, keepdim=True).tanh(),
    lambda x: x + x.sum(0).sin(),
]
BINARY = [torch.add, torch.mul, lambda a, b: torch.where(a > b, a, 2 * b), lambda a, b: a - b.cos()]
UPDATES = ["add_", "mul_", "copy_"]


@dataclass(eq=False)
class Value:
    handle: pg.Tensor
    wholes: list  # For each rank of its group. They differ only if it is Local.


class RandomProgram:
    def __init__(self, seed, size):
        self.random, self.size = random.Random(seed), size
        self.generator = torch.Generator().manual_seed(seed)
        self.updating, self.dropping = (self.random.random() < chance for chance in (0.4, 0.3))
        self.grouped = self.random.random() < 0.3
        self.sources, self.values = {}, []
        home = self._group() if self.grouped else None
        shape = [self._length() for _ in range(self.random.choice([1, 2, 2, 2, 3]))]
        self._start(shape, home)
        for _ in range(self.random.randint(3, 12)):
            with contextlib.suppress(pg.ProgramError):
                self._step()
        self.outputs = [
            self.values[-1],
            *self.random.sample(self.values, self.random.randint(0, 1)),
        ]
        self.program = pg.Program(*(value.handle for value in self.outputs))
        names = {line.split()[1] for line in str(self.program).splitlines() if " " in line}
        self.sources = {name: entry for name, entry in self.sources.items() if name in names}

    def schedule(self):
        """Up to six transformations, on some values or on all, of those that apply."""
        program, steps = self.program, []
        names = [
            "split",
            "reorder",
            "fuse",
            "overlap",
            *self.random.sample(["split", "overlap"], 1),
        ]
        if self.random.random() < 0.4:
            self.random.shuffle(names)
        for name in names:
            values = [v.handle for v in self.values if self.random.random() < 0.15]
            options = {
                "overlap": {"chunks": self.random.choice([2, 2, 3, 5])},
                "split": {"dim": self.random.choice([None, None, 0, -1])},
            }.get(name, {})
            for chosen in (values, []) if self.random.random() < 0.85 else ():
                with contextlib.suppress(pg.ProgramError):
                    program = getattr(program, name)(*chosen, **options)
                    steps.append(name)
                    break
        return program, steps

    def held(self, handle, wholes, rank):
        """What a rank holds of a value, or None."""
        members = handle.ranks or range(self.size)
        if rank not in members:
            return None
        place = members.index(rank)
        if isinstance(handle.layout, pg.Sliced):
            parts = wholes[place].chunk(len(members), handle.layout.dim)
            return parts[place] if place < len(parts) else parts[0].narrow(handle.layout.dim, 0, 0)
        return wholes[place]

    def draw(self, handle):
        count = len(handle.ranks or range(self.size))
        wholes = [torch.randn(handle.shape, generator=self.generator) for _ in range(count)]
        return wholes if handle.layout == pg.Local else wholes[:1] * count

    def _length(self):
        return self.random.choice([1, 2, 3, 4, 5, 7, 9, 12, 17])

    def _group(self):
        return self.random.sample(range(self.size), self.random.randint(1, self.size))

    def _source(self, shape, layout, ranks, state=False):
        name = f"x{len(self.sources)}"
        if state:
            handle = pg.state(name, shape, ranks=ranks)
        else:
            handle = pg.input(name, shape, layout, ranks=ranks, requires_grad=not self.updating)
        first = [whole.requires_grad_() for whole in self.draw(handle)]
        self.sources[name] = (Value(handle, first), first, state)
        return self.sources[name][0]

    def _start(self, shape, ranks):
        if len(shape) > 1 and self.random.random() < 0.6:
            inner = self._length()
            x = self._source([*shape[:-1], inner], pg.Sliced(-1), ranks)
            self._matmul(x, self._source([inner, shape[-1]], pg.Sliced(0), ranks))
        else:
            self.values.append(self._source(shape, pg.Local, ranks))
        self._communicate(self.values[-1])

    def _step(self):
        x = self.random.choice(self.values[-1:] * 8 + self.values)
        shape, ranks = list(x.handle.shape), x.handle.ranks
        layout = self.random.choice([pg.Replicated] * 3 + [x.handle.layout, pg.Local, pg.Sliced(0)])
        kind = self.random.choice("uuubbbcccmsdpp")
        if kind == "u":
            self._map(self.random.choice(UNARY), x)
        elif kind == "b":
            other = self.random.choice([shape, shape[-1:], [*shape[:-1], 1], []])
            old = self.random.random() < 0.4
            y = self.random.choice(self.values) if old else self._source(other, layout, ranks)
            self._map(self.random.choice(BINARY), *self.random.sample([x, y], 2))
        elif kind == "m" and len(shape) > 1:
            self._matmul(x, self._source([shape[-1], self._length()], layout, ranks))
        elif kind == "s" and self.grouped:
            to = self.random.choice(
                [self._group(), self.random.sample(range(self.size), len(ranks))]
            )
            wholes = [x.wholes[place % len(ranks)] for place in range(len(to))]
            self.values.append(Value(pg.send(x.handle, to), wholes))
        elif kind == "d" and self.dropping:
            self.values.append(Value(F.dropout(x.handle, 0.3), x.wholes))
        elif kind == "p" and self.updating:
            self._update(x, shape, ranks)
        else:
            self._communicate(x)

    def _map(self, function, *values):
        handle = function(*(value.handle for value in values))
        wholes = [function(*row) for row in zip(*(v.wholes for v in values), strict=True)]
        self.values.append(Value(handle, wholes))

    def _matmul(self, x, w):
        handle, count = x.handle @ w.handle, len(x.wholes)
        pairs = list(zip(x.wholes, w.wholes, strict=True))
        if handle.layout == pg.Local and pg.Local not in (x.handle.layout, w.handle.layout):
            pairs = [
                (pg.Sliced(-1).part(a, place, count), pg.Sliced(0).part(b, place, count))
                for place, (a, b) in enumerate(pairs)
            ]
        self.values.append(Value(handle, [a @ b for a, b in pairs]))

    def _communicate(self, x):
        if x.handle.layout != pg.Local:
            self.values.append(Value(pg.all_gather(x.handle), x.wholes))
            return
        scatter = self.random.random() < 0.25
        dim = self.random.choice([0, -1])
        handle = pg.reduce_scatter(x.handle, dim) if scatter else pg.all_reduce(x.handle)
        self.values.append(Value(handle, [sum(x.wholes)] * len(x.wholes)))

    def _update(self, x, shape, ranks):
        if self.random.random() < 0.3:
            target = self.random.choice([value for value, _, _ in self.sources.values()])
        else:
            state = x.handle.layout == pg.Replicated and self.random.random() < 0.5
            target = self._source(shape, x.handle.layout, ranks, state)
        method = self.random.choice(UPDATES)
        getattr(target.handle, method)(x.handle)
        pairs = zip(target.wholes, x.wholes, strict=True)
        target.wholes = [getattr(old.clone(), method)(new) for old, new in pairs]
        self.values.append(target)
