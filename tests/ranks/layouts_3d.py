"""A 3D matmul plan on 8 real ranks."""

import functools

import pytest
from parallel.parallel_checks import (
    assert_close,
    assert_same_weights,
    backward,
    bytes_written,
    case,
    parallel,
    train,
)
from parallel.parallel_models import Task, labelled, mlp

from ascwfbp.solver import layout


@case
def trains_and_sends_what_is_predicted(job):
    task = Task(functools.partial(mlp, 512), labelled(512))
    plain = task.model()
    with parallel(task, layout.plan_3d, rows=128) as model:
        first = model.graph.operators[0]
        assert {first.loops[at].name for at in model.plan.operators[0].axes} == {"m", "k", "n"}
        assert model.get_parameter("0.weight").to_local().numel() == 512 * 512 / 8
        assert_close(train(model, task, (128, 128)), train(plain, task, (128, 128)))
        assert_same_weights(model, plain)
        before = bytes_written()
        backward(model, task, 0, 128)
        assert bytes_written() - before == pytest.approx(model.plan.sent_bytes, rel=0.05)
