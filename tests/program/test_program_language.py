"""What a program refuses, and how it prints."""

import pytest
import torch
from torch.nn import functional as F

from ascwfbp import program as pg


def of(layout, shape=(4, 6), name="x", **options):
    return pg.input(name, shape, layout, **options)


ROWS, COLUMNS, WHOLE, OWN = pg.Sliced(0), pg.Sliced(1), pg.Replicated, pg.Local
ILLEGAL = {
    "slices do not line up": lambda: of(ROWS) + of(COLUMNS),
    "do not line up": lambda: of(ROWS) @ of(COLUMNS, (6, 2)),
    "Local tensor has no slices": lambda: of(ROWS) * of(OWN),
    "cannot be broadcast": lambda: of(ROWS, (1, 6)) + of(WHOLE),
    "do not broadcast": lambda: of(WHOLE) + of(WHOLE, (5,)),
    r"needs the shapes": lambda: of(WHOLE) @ of(WHOLE),
    "has this value already": lambda: pg.all_reduce(of(WHOLE)),
    "hold different elements": lambda: pg.reduce_scatter(of(ROWS)),
    "this is whole": lambda: pg.all_gather(of(OWN)),
    "no dimension 2": lambda: of(pg.Sliced(2)),
    "only part of a row": lambda: of(COLUMNS).softmax(1),
    "Add it after all_reduce": lambda: F.linear(of(COLUMNS), of(COLUMNS), of(WHOLE, (4,))),
    "would turn .* Replicated into .* Local. Use all_reduce": lambda: of(WHOLE).add_(of(OWN)),
    "into .* Sliced.0.. Use all_gather": lambda: of(WHOLE).copy_(of(ROWS)),
    "of that shape and dtype": lambda: of(WHOLE, (6,)).mul_(of(WHOLE)),
    "transpose cannot be updated": lambda: of(WHOLE).T.add_(1),
    "different ranks": lambda: of(WHOLE, ranks=[0]) + of(WHOLE, ranks=[1]),
    "lies on every rank": lambda: pg.send(of(WHOLE), [1]),
    "one partner": lambda: pg.send(of(ROWS, ranks=[0, 1]), [2]),
    "no group of ranks": lambda: of(WHOLE, ranks=[0, 0]),
    "torch.Tensor cannot be part": lambda: torch.ones(6) + of(WHOLE),
    "no operator 'cumsum'": lambda: torch.cumsum(of(WHOLE), 0),
    "no operator 'indexing'": lambda: of(WHOLE)[0],
    "takes only input, dim, keepdim": lambda: of(WHOLE).sum(dtype=torch.int32),
    "int cannot be part": lambda: of(WHOLE) @ 3,
    "takes a dtype, not 'cpu'": lambda: of(WHOLE).to("cpu"),
    "no value until it runs": lambda: bool(of(WHOLE) > 0),
    "probability is 2": lambda: of(WHOLE).dropout(2),
    "Give lengths above 0": lambda: of(WHOLE, (4, 0)),
    "keyword argument": lambda: of(WHOLE, name="a b"),
    "Two inputs are named 'x'": lambda: pg.Program(of(WHOLE) + of(WHOLE)),
    "has no backward": lambda: pg.Program(of(WHOLE, requires_grad=True).add_(1)),
    "uses rank 1, but the job has 1": lambda: pg.Program(of(WHOLE, ranks=[1]) + 1).compile(),
    "the limit is 2000": lambda: pg.Program(sum([of(WHOLE)] * 2000)),
}


@pytest.mark.parametrize("reason", ILLEGAL)
def test_an_illegal_program_is_refused_where_it_is_written(reason):
    with pytest.raises(pg.ProgramError, match=reason):
        ILLEGAL[reason]()


def test_layouts_are_inferred():
    assert (of(COLUMNS) @ of(ROWS, (6, 2))).layout == OWN
    assert (of(WHOLE) @ of(COLUMNS, (6, 2))).layout == COLUMNS
    assert (of(WHOLE, (3, 4, 6)) + of(ROWS)).layout == COLUMNS
    assert of(ROWS).T.layout == COLUMNS
    assert of(COLUMNS).sum(0).layout == ROWS
    assert of(COLUMNS).norm().layout == WHOLE
    assert pg.send(of(ROWS, ranks=[0, 1]), [3, 2]).ranks == (3, 2)


def test_only_what_torch_returns_unchanged_is_the_same_tensor():
    x, scalar = of(WHOLE), of(WHOLE, ())
    assert x.float() is x and F.dropout(x, training=False) is x
    assert scalar.sum() is not scalar


def test_a_transformation_says_why_it_does_not_apply():
    x = of(OWN)
    total = pg.all_reduce(x)
    rows = total.softmax(0)
    program = pg.Program(rows)
    reasons = {
        "split takes an all_reduce, but .* comes from softmax": lambda: program.split(rows),
        "is not in this program": lambda: program.split(pg.all_reduce(x)),
        "this program has none": lambda: program.split().split(),
        "an all_gather, which split makes": program.reorder,
        "softmax cannot run on its slices": program.split(dim=0).reorder,
        "nothing uses its result": pg.Program(total).split().reorder,
        "one element has no parts": pg.Program(pg.all_reduce(x.sum())).split,
        "no two of these operators": program.fuse,
        "no dimension as long as chunks=8": lambda: program.overlap(chunks=8),
        "nothing next to the all_reduce": lambda: program.overlap(chunks=2),
        "chunks is 1": lambda: program.overlap(chunks=1),
    }
    for reason, transform in reasons.items():
        with pytest.raises(pg.ProgramError, match=reason):
            transform()


def test_a_schedule_prints_and_leaves_its_program_alone():
    total = pg.all_reduce(of(COLUMNS, (8, 6)) @ of(ROWS, (6, 2), "w"))
    program = pg.Program(torch.relu(total + of(WHOLE, (2,), "b")))
    before = str(program)
    assert str(program.split(total).reorder(total).fuse().overlap(chunks=2)).splitlines() == [
        "input b                    float32[2] Replicated",
        "input w                    float32[6, 2] Sliced(0)",
        "input x                    float32[8, 6] Sliced(1)",
        "overlap in 2 chunks:",
        "  %1 = matmul(x, w)        float32[8, 2] Local",
        "  %2 = reduce_scatter(%1)  float32[8, 2] Sliced(0)",
        "  fuse:",
        "    %3 = add(%2, b)        float32[8, 2] Sliced(0)",
        "    %4 = relu(%3)          float32[8, 2] Sliced(0)",
        "  %5 = all_gather(%4)      float32[8, 2] Replicated",
        "return %5",
    ]
    assert str(program) == before
