import itertools
import math
import random

import numpy as np
import pytest
from layout_graphs import Builder, mlp, transformer

from ascwfbp.solver import layout
from ascwfbp.solver.layout import Machine, NothingFits, elimination, exact, plan_layout, predict
from ascwfbp.solver.layout.costs import evaluate
from ascwfbp.solver.layout.placement import divides
from ascwfbp.solver.layout.prices import link
from ascwfbp.solver.layout.repeats import classes
from ascwfbp.solver.layout.space import Space, cut_stages, prime_mesh
from ascwfbp.solver.layout.terms import Terms

SLOW = Machine(link(1e8, 1e-4), link(1e10, 1e-6), 5e10, 1e10, 1e9)


def every_plan(space):
    domains = [
        [a for a in itertools.product(options, repeat=len(space.mesh)) if divides(space.mesh, a, n)]
        for options, n in zip(space.options, space.sizes, strict=True)
    ]
    return map(space.plan, itertools.product(*domains))


def branches(batch, width):
    """Two readers of one activation, which may share a move, and of one weight."""
    build = Builder(batch, width)
    first = build.linear("x", width, "tied")
    return build.graph(build.pointwise(first, build.linear(first, width, "tied")))


def small_graph(seed):
    size = random.Random(seed).choice
    batch, widths = size([6, 96, 1536]), [size([12, 96, 768]) for _ in range(3)]
    return [
        (mlp(batch, *widths), 2, 1),
        (branches(batch, widths[0]), 3, 1),
        (mlp(batch, *widths[:2]), 6, 2),
    ][seed % 3]


@pytest.mark.parametrize("seed", range(6))
def test_the_exact_search_matches_brute_force_at_any_memory(seed):
    graph, devices, per_node = small_graph(seed)
    machine = Machine(
        link(10.0 ** (8 + 2 * (seed // 3)), 1e-5), SLOW.inside, 5e10, 1e10, 1e9, seed % 2 / 4
    )
    space = Space(graph, prime_mesh(devices, per_node))
    costs = [evaluate(graph, plan, machine, per_node) for plan in every_plan(space)]
    least = min(cost.memory_bytes for cost in costs)
    unlimited = min(costs, key=lambda cost: cost.total).memory_bytes
    terms = Terms(space, machine, per_node, range(len(space.sizes)))
    for memory in (None, (least + unlimited) / 2, least):
        fitting = [cost for cost in costs if cost.memory_bytes <= (memory or math.inf)]
        best, unqueued = min(c.total for c in fitting), min(c.total - c.queued for c in fitting)
        plan = plan_layout(graph, devices, per_node=per_node, memory=memory, machine=machine)
        is_tight = best <= unqueued * (1 + exact.GAP)
        assert (plan.search == "performance model, exact") == is_tight
        assert plan.seconds == pytest.approx(best, rel=exact.GAP if is_tight else 0.05)
        alone = space.plan(exact.solve_exactly(terms, memory, best).choices)
        cost = evaluate(graph, alone, machine, per_node)
        assert cost.total - cost.queued == pytest.approx(unqueued, rel=exact.GAP)
    with pytest.raises(NothingFits) as refusal:
        plan_layout(graph, devices, per_node=per_node, memory=least - 100, machine=machine)
    assert refusal.value.plan.memory_bytes == least
    assert "which is 100 B too much" in str(refusal.value)


@pytest.mark.parametrize("seed", range(20))
def test_elimination_matches_brute_force_in_any_order(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 4, 6).tolist()
    scopes = [tuple(sorted(random.choice(6, random.integers(1, 4), False))) for _ in range(8)]
    tables = [(scope, random.random([sizes[v] for v in scope])) for scope in scopes]

    def total(picks):
        return sum(values[tuple(picks[v] for v in scope)] for scope, values in tables)

    best = min(map(total, np.ndindex(*sizes)))
    for order in (random.permutation(6).tolist(), elimination.fewest_neighbours_first(6, scopes)):
        assert total(elimination.minimise(sizes, tables, order)) == pytest.approx(best)


def test_elimination_stays_small_on_a_dense_graph():
    apart = [((a, b), 1 - np.eye(4)) for a, b in itertools.combinations(range(40), 2)]
    pull = ((0,), np.array([1.0, 1, 0, 1]))
    assert elimination.minimise([4] * 40, [*apart, pull], range(40)) == [2] * 40


@pytest.mark.parametrize("tokens", [16, 256, 4096])
def test_descent_comes_close_to_the_exact_plan_and_says_that_it_is_not(tokens, monkeypatch):
    graph = transformer(tokens, 256, 1)
    best = plan_layout(graph, 4, per_node=2, machine=SLOW)
    monkeypatch.setattr(exact, "MOST_PAIRS", 0)
    plan = plan_layout(graph, 4, per_node=2, machine=SLOW)
    assert "exact" in best.search and "not proven" in plan.search
    assert best.seconds * 0.999 <= plan.seconds <= best.seconds * 1.03


def test_the_terms_add_up_to_the_whole_cost():
    graph = transformer(64, 32, 3)
    space = Space(graph, (2, 2))
    amounts = layout.prices.Amounts.of(graph, 4)
    terms = Terms(space, amounts, 2, classes(graph))
    pick = random.Random(0).choice
    for _ in range(10):
        domains = [(tuple(pick(space.options[at]) for _ in "ab"),) for at in terms.members]
        parts = [terms.own(variable, domain) for variable, domain in enumerate(domains)]
        parts += [terms.table(use, domains) for use in terms.uses]
        waited, reduced, memory = sum(part.reshape(3) for part in parts)
        cost = evaluate(graph, space.plan([domains[v][0] for v in terms.classes]), amounts, 2)
        assert (waited + reduced, memory) == pytest.approx(
            (cost.total, cost.memory_bytes - cost.spilled)
        )


@pytest.mark.parametrize("machine", [None, SLOW])
@pytest.mark.parametrize("devices", [2, 6, 7])
def test_shapes_decide_between_data_and_operator_parallelism(machine, devices):
    wide, tall = mlp(84, 1680, 3360, 1680), mlp(84_000, 168, 168, 168)
    plan = plan_layout(wide, devices, machine=machine)
    assert 0 < plan.sent_bytes < layout.data_plan(wide, devices).sent_bytes / 10
    plan = plan_layout(tall, devices, machine=machine, split_batch=True)
    assert plan.sent_bytes == layout.data_plan(tall, devices, split_batch=True).sent_bytes


def test_one_process_wins_on_a_hopeless_link():
    graph = transformer(64, 64, 2)
    plan = plan_layout(graph, 16, machine=Machine(link(1e3, 1.0)))
    assert plan.sent_bytes == 0
    assert plan.seconds <= predict(graph, layout.replicated_plan(graph, 16), Machine()).seconds


@pytest.mark.parametrize("machine", [None, SLOW])
def test_memory_steers_the_search(machine):
    graph = transformer(16384, 128, 3)
    free = plan_layout(graph, 8, machine=machine, split_batch=True)
    limit = free.memory_bytes - 1e6
    tight = plan_layout(graph, 8, machine=machine, split_batch=True, memory=limit)
    assert tight.memory_bytes <= limit
    assert tight.sent_bytes < 2 * free.sent_bytes
    with pytest.raises(NothingFits, match=r"fits in 1.00 MB on each of 8 devices.*too much"):
        plan_layout(graph, 8, machine=machine, memory=1e6)


def test_a_pipeline_is_chosen_only_if_asked_for_and_only_where_it_wins():
    graph = transformer(2048, 1024, 4)
    slow = Machine(link(3e6, 1e-4), SLOW.inside, 5e9, 1e10, 1e9)
    flat, staged = (plan_layout(graph, 2, machine=slow, pipeline=may) for may in (False, True))
    assert (flat.stages, staged.stages) == (1, 2)
    assert staged.seconds < flat.seconds
    fast = Machine(link(1e13, 0), SLOW.inside, 5e9, 1e13, 1e12)
    assert plan_layout(graph, 2, machine=fast, pipeline=True).stages == 1


def test_stages_are_even_and_cut_between_blocks():
    graph = transformer(64, 32, 4)
    stages = cut_stages(graph, 4)
    assert stages == [int(op.module.split(".")[1]) for op in graph.operators]
    assert cut_stages(mlp(4, 1000, 1000, 2, 2), 3) == [0, 0, 1, 1, 2]


def test_repeated_blocks_cost_the_search_nothing_but_equal_layers_stay_apart():
    assert max(classes(transformer(64, 32, 30))) == max(classes(transformer(64, 32, 2)))
    assert classes(mlp(8, 8, 8, 8)) == list(range(5))


def test_a_matmuls_bytes_fall_as_the_devices_to_the_minus_two_thirds():
    graph = mlp(2**15, 2**15, 2**15)
    few, many = (plan_layout(graph, n, split_batch=True).sent_bytes for n in (512, 4096))
    assert math.log(many / few, 8) == pytest.approx(-2 / 3, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices must be a whole number from 1 to 65536"),
        ({"devices": 10**9}, "devices must be"),
        ({"devices": 6, "per_node": 4}, "6 devices do not fill nodes of 4"),
        ({"devices": 2, "memory": math.nan}, "memory must be a number"),
        ({"devices": 2, "memory": 0}, "bytes of one device"),
        ({"devices": 3, "split_batch": True}, "a split batch of 8 has no 3 equal parts"),
        ({"devices": 2, "split_batch": True, "pipeline": True}, "cannot be split"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        plan_layout(mlp(8, 8, 8), **options)


@pytest.mark.parametrize("machine", [None, SLOW])
def test_one_device_and_devices_that_divide_nothing_replicate(machine):
    for devices in (1, 13):
        plan = plan_layout(mlp(8, 8, 8), devices, machine=machine, pipeline=True)
        assert (plan.devices, plan.sent_bytes) == (devices, 0)
