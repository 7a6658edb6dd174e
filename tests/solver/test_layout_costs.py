"""Plans by rule against textbook figures, and the plan's file, formulas and report."""

import json
from dataclasses import replace

import pytest
from layout_graphs import Builder, mlp, transformer

from ascwfbp.solver import layout
from ascwfbp.solver.layout import Machine, Plan, predict
from ascwfbp.solver.layout.comparison import compare
from ascwfbp.solver.layout.costs import evaluate
from ascwfbp.solver.layout.formulas import formulas
from ascwfbp.solver.layout.graph import EMBEDDING, Operand
from ascwfbp.solver.layout.moves import BROADCAST, PARTIAL, move
from ascwfbp.solver.layout.placement import Placement
from ascwfbp.solver.layout.prices import link

FREE = 1e24


def test_data_parallelism_sends_a_ring_of_the_gradients_and_keeps_five_copies():
    graph = mlp(64, 32, 48, bias=True)
    plan = layout.data_plan(graph, 4, split_batch=True)
    weights = 4 * (32 * 48 + 48)
    assert plan.sent_bytes == 1.5 * weights
    assert plan.memory_bytes == 5 * weights + 4 * 16 * (32 + 48) + 2 * 4 * 16 * 48


def test_where_activations_are_small_the_peak_is_in_the_update():
    plan = layout.replicated_plan(mlp(2, 64, 64), 2)
    assert plan.memory_bytes == 5 * 4 * 64 * 64


def test_the_expert_layout_has_four_all_reduces_for_each_block():
    one, two = (layout.expert_plan(transformer(64, 32, n), 4).sent_bytes for n in (1, 2))
    assert two - one == 4 * 1.5 * (4 * 64 * 32)


def test_a_bias_is_added_once_to_a_split_sum():
    graph = mlp(8, 8, 8, 8, bias=True)
    placement = Placement(graph, layout.expert_plan(graph, 2))
    assert placement.used[graph.operators[-1].name][2] == ((PARTIAL,), (BROADCAST,))
    assert PARTIAL not in placement.made["fc1.bias"].gradient


def test_a_3d_plan_cuts_every_loop_and_stores_each_weight_once():
    graph = mlp(64, 64, 64, 64)
    plan = layout.plan_3d(graph, 8)
    assert [sorted(c.axes) for c in plan.operators if "matmul" in c.name] == [[0, 1, 2]] * 2
    assert all(min(choice.axes) >= 0 for choice in plan.parameters)
    assert len(layout.named_plans(graph, 4)) >= 10


def test_gradients_hide_behind_backward_except_the_first_layers():
    graph = mlp(1000, 100, 100, 100, 100)
    plan = layout.data_plan(graph, 2, split_batch=True)
    matmul, weight = 2 * 500 * 100 * 100, 4 * 100 * 100
    slow, fast = (Machine(link(1, 0), link(1, 0), speed, FREE, FREE) for speed in (1, 1e5))
    assert predict(graph, plan, slow).seconds == pytest.approx(8 * matmul + weight, rel=0.005)
    assert predict(graph, plan, fast).seconds == pytest.approx(5e-5 * matmul + 3 * weight, rel=1e-4)


def test_backwards_moves_queue_behind_gradients_only_between_nodes():
    graph, machine = transformer(64, 32, 2), Machine(link(1, 0), link(1, 0), 1, FREE, FREE)
    plan = layout.expert_plan(graph, 4, tensor=2)
    apart, together = (evaluate(graph, plan, machine, per_node) for per_node in (1, 2))
    assert together.queued == 0 < apart.queued


def test_each_move_waits_for_the_other_devices():
    graph = transformer(64, 32, 2)
    plan, machine = layout.expert_plan(graph, 2), Machine(link(FREE, 0), link(FREE, 0), FREE)
    one, two = (predict(graph, plan, replace(machine, wait_seconds=s)).seconds for s in (1, 2))
    assert two - one == pytest.approx(4 * 2)  # Four all-reduces for each block.


def test_the_devices_own_share_of_a_transfer_hides_behind_nothing():
    graph = mlp(1000, 100, 100, 100, 100)
    plan = layout.data_plan(graph, 2, split_batch=True)
    weight, free = 4 * 100 * 100, Machine(link(1, 0), link(1, 0), 1, FREE, FREE)
    seconds = [predict(graph, plan, replace(free, busy_share=s)).seconds for s in (0, 0.5)]
    assert seconds[1] - seconds[0] == pytest.approx(weight)  # Half of the two that hid.


@pytest.mark.parametrize(("is_tied", "rows"), [(False, 8), (True, 100)])
def test_a_table_costs_the_time_of_the_rows_that_a_step_can_touch(is_tied, rows):
    build = Builder(8)
    inputs = Operand(build.parameter("head.weight", 100, 4), (None, 1)), Operand("x", (0,))
    x = build.add(EMBEDDING, {"m": 8, "n": 4}, inputs, (8, 4), (0, 1))
    graph = build.graph(build.linear(x, 100, "head") if is_tied else x)
    machine = Machine(link(1, 0), link(1, 0), FREE, FREE, FREE)
    plan = predict(graph, layout.data_plan(graph, 2, split_batch=True), machine)
    assert plan.seconds == pytest.approx(rows * 4 * 4)


def test_a_pipeline_pays_for_its_bubble_and_sends_each_boundary_both_ways():
    graph = transformer(64, 32, 4)
    machine = Machine(link(FREE, 0), link(FREE, 0), 1, FREE, FREE)
    whole = predict(graph, layout.replicated_plan(graph, 1), machine).seconds
    plan = predict(graph, layout.pipelined_plan(graph, 4, 4, 8), machine)
    assert plan.seconds == pytest.approx(whole / 4 * (8 + 3) / 8, rel=0.001)
    assert plan.sent_bytes == 3 * 2 * (4 * 64 * 32) / 4


def test_a_nodes_devices_share_its_link_and_each_hop_has_a_start_up():
    machine = Machine(link(1, 100), link(10, 1), bytes_per_second=FREE)

    def seconds(*summed):
        (step,) = move((2, 4), summed, (BROADCAST, BROADCAST))
        return machine.step(step, 1000, per_node=4)

    assert seconds(BROADCAST, PARTIAL) == pytest.approx(6 * 1 + 1500 / 10)
    assert seconds(PARTIAL, BROADCAST) == pytest.approx(2 * 100 + 4 * 1000)
    assert seconds(PARTIAL, PARTIAL) == pytest.approx(14 * 100 + 1750)


@pytest.mark.parametrize("name", ["data parallel", "expert", "column", "tensor x counter"])
def test_the_formulas_give_the_plans_own_bytes(name):
    build = Builder(32, 64)
    graph = build.graph(build.norm(build.linear(build.norm("x"), 128, "fc", bias=True)))
    plan = layout.named_plans(graph, 4).get(name) or layout.expert_plan(graph, 4)
    (found,) = formulas(graph, plan)
    assert found.computation == "2*batch*k*n/(p_batch*p_k*p_n)"
    assert eval(found.computation, found.symbols) == 2 * 32 * 64 * 128 / 4
    elements = eval(f"{found.communication} + {found.redistribution}", found.symbols)
    gathered = 0 if name == "data parallel" else 4 * 32 * 128 * (1 - 1 / found.symbols["p_n"])
    returned = 4 * 32 * 128 * 0.75 * (name == "data parallel")
    assert 4 * elements + gathered + returned == plan.sent_bytes


def test_the_report_folds_repeats_names_unknown_operators_and_escapes_names():
    build = Builder(8, 8)
    graph = build.graph(build.unknown(build.linear("x", 8, "evil\x1b[2J")))
    text = layout.layout_report(graph, layout.plan_layout(graph, 2))
    assert "evil\\x1b[2J" in text and "\x1b" not in text
    assert text.endswith("run whole on every device: unknown (x1)")
    graph = transformer(64, 32, 5)
    plan = layout.expert_plan(graph, 4)
    assert "blocks.*.up (x5)" in layout.layout_report(graph, plan)
    found = compare(graph, plan, 1, None, None)
    for name, other in (("this plan", plan), ("data parallel", layout.data_plan(graph, 4))):
        assert sum(layer.sent_bytes[name] for layer in found.layers) == other.sent_bytes
        held = sum(layer.memory_bytes[name] for layer in found.layers)
        assert held == sum(evaluate(graph, other, layout.Machine(), 1).held) < other.memory_bytes


def test_a_saved_plan_fits_its_model_at_other_batches_only(tmp_path):
    plan = layout.pipelined_plan(mlp(8, 8, 8, 8), 4, 2, 2)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    assert Placement(mlp(16, 8, 8, 8), plan).graph.batch_size == 8
    with pytest.raises(ValueError, match="for another model"):
        Placement(mlp(8, 8, 16, 8), plan)
    with pytest.raises(ValueError, match="cannot cut 'matmul_0'"):
        Placement(mlp(6, 8, 8, 8), plan)
    wrong = replace(plan.operators[0], axes=(9,))
    with pytest.raises(ValueError, match="cannot cut"):
        Placement(mlp(8, 8, 8, 8), replace(plan, operators=(wrong, *plan.operators[1:])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade ascwfbp"),
        ({"mesh": [2, 2]}, "has 1 axes, and the mesh 2"),
        ({"mesh": [0]}, "each of mesh"),
        ({"mesh": [65536] * 3}, "at most 65536 devices"),
        ({"micro_batches": 4}, "do not suit 1 stages"),
        ({"split_batch": "no"}, "must be a bool"),
        ({"operators": [{"name": "a", "axes": [True]}]}, "each of axes"),
        ({"operators": [{"name": "a", "axes": [0], "stage": 1}]}, "start at 0"),
        ({"parameters": None}, "must be a JSON object"),
    ],
)
def test_a_damaged_plan_is_refused(change, message):
    fields = json.loads(layout.data_plan(mlp(8, 8, 8), 2).to_json())
    with pytest.raises(ValueError, match=message):
        Plan.from_json(json.dumps(fields | change))
