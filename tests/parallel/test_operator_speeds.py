from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from parallel.zoo import ZOO

from ascwfbp.parallel import operator_speeds
from ascwfbp.profiler.graph import capture
from ascwfbp.solver import layout
from ascwfbp.solver.layout.graph import HEAVY

ALONE = SimpleNamespace(gather=lambda *_: None, slowest=lambda seconds, _: seconds)
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "slowdowns"),
    [("llama", (1, 1)), ("resnet", (1, 1)), ("llama", (3, 1)), ("llama", (1, 3))],
)
def test_fitted_speeds_predict_what_the_operators_took_outside_a_slow_spell(name, slowdowns):
    captured, machine = capture(ZOO[name].model(), ZOO[name].data(0)[0]), layout.Machine()
    ran = []

    def timed(slowdown, work, device):
        work()
        ran.append(work)
        return 1e-3 * slowdown

    state = torch.get_rng_state()
    times = operator_speeds.OperatorTimes(captured, machine, ALONE, CPU)
    for slowdown in slowdowns:
        with mock.patch.object(operator_speeds, "mean_seconds", partial(timed, slowdown)):
            times.add_rounds()
    fitted = times.fitted(machine)
    groups = operator_speeds._groups(captured, operator_speeds._predicted(captured.graph, machine))
    assert len(ran) % len(groups) == 0 and len(ran) >= len(groups) * operator_speeds.LEAST_ROUNDS
    members = {at for group in groups for at in group}
    assert members >= {at for at, op in enumerate(captured.graph.operators) if op.kind in HEAVY}
    total = operator_speeds._predicted(captured.graph, fitted).sum()
    assert total == pytest.approx(1e-3 * len(members), rel=1e-3)
    assert torch.equal(state, torch.get_rng_state())
