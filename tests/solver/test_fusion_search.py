"""The joint search, on graphs small enough to try everything."""

import time
from random import Random

import pytest
from fusion_exhaustive import all_candidates, search_exhaustively

from ascwfbp.solver import Gradient, Network, Workload, simulate, solve
from ascwfbp.solver.fusion import Graph, Link, Node, Step, search
from ascwfbp.solver.fusion.graph import positions
from ascwfbp.solver.fusion.moves import MOVES
from ascwfbp.solver.fusion.search import cost

MB = 10**6


def schedule_of(step, candidate):
    return solve(step.workload(candidate), step.network, "optimal", step.lanes)


def step_of(nodes, seconds, traffic, sizes, network, others=(), busy_share=0.0):
    """A region takes its nodes' seconds, and pays for each result that it reads or writes."""
    graph, inputs = Graph(nodes), {node.name: node.inputs for node in nodes}

    def estimate(members, outputs):
        read = {source for name in members for source in inputs[name]} - set(members)
        return sum(seconds[n] for n in members) + sum(traffic[n] for n in [*sorted(read), *outputs])

    whole = estimate(graph.names(graph.everything), graph.names(graph.returned))
    gradients = [Gradient(name, size, 0.05 + whole) for name, size in sizes.items()]
    gradients = sorted([*gradients, *others], key=lambda gradient: gradient.ready_seconds)
    first, last = gradients[0].ready_seconds, gradients[-1].ready_seconds
    workload = Workload(tuple(gradients), first, last - first, 0.01)
    return Step(graph, estimate, whole, workload, Link(network, 2, busy_share))


def random_step(seed, count):
    random, nodes = Random(seed), []
    leaves = {count - 1, *random.sample(range(count - 1), max(2, count // 3))}
    for index in range(count):
        inputs = random.sample(nodes[-3:], min(len(nodes), random.randint(1, 2)))
        gradients = (f"w{index}",) if index in leaves else ()
        names = tuple(node.name for node in inputs)
        nodes.append(Node(f"n{index}", names, gradients, cheap=random.random() < 0.6))
    seconds = {node.name: random.uniform(0.0, 0.002 if node.cheap else 0.03) for node in nodes}
    traffic = {node.name: random.uniform(0.0, 0.006) for node in nodes}
    sizes = {f"w{index}": random.randint(1, 9) * MB for index in sorted(leaves)}
    per_byte = random.uniform(0.5, 2) * sum(seconds.values()) / sum(sizes.values())
    network = Network.linear(random.uniform(0, 0.004), per_byte, 1.8)
    return step_of(nodes, seconds, traffic, sizes, network)


def chain(layers, network, **more):
    nodes = []
    for layer in range(layers):
        before = (f"x{layer - 1}",) if layer else ()
        nodes += [Node(f"x{layer}", before), Node(f"g{layer}", before, (f"w{layer}",))]
    names = [node.name for node in nodes]
    sizes = {f"w{layer}": MB for layer in range(layers)}
    seconds, traffic = dict.fromkeys(names, 0.01), dict.fromkeys(names, 0.0002)
    return step_of(nodes, seconds, traffic, sizes, network, **more)


@pytest.mark.parametrize("seed", range(12))
def test_search_matches_exhaustive_search(seed):
    step = random_step(seed, 7)
    found, best = search(step), search_exhaustively(step)
    assert cost(step, found.candidate) == pytest.approx(cost(step, best.candidate))


@pytest.mark.parametrize("seed", range(4))
def test_moves_give_candidates_that_can_run(seed):
    graph, random = random_step(seed, 30).graph, Random(seed)
    candidate, copies = graph.whole, 0
    for _ in range(400):
        candidate = random.choice(MOVES)(graph, candidate, random)
        copies |= candidate.recomputed
        written = 0
        for members, outputs in graph.parts(candidate):
            assert all(
                graph.inputs[node] & ~(members | written) == 0 for node in positions(members)
            )
            assert outputs & ~members == 0 and outputs & written == 0
            written |= outputs
        assert graph.returned & ~written == 0
        assert sum(candidate.regions) + candidate.recomputed == graph.everything
    assert copies and copies & ~graph.cheap == 0


def test_moves_reach_every_candidate_and_no_other():
    graph, random = random_step(1, 6).graph, Random(0)
    reached, new = set(), {graph.whole}
    while new:
        reached |= new
        new = {move(graph, one, random) for one in sorted(new) for move in MOVES * 100} - reached
    assert reached == all_candidates(graph)


def test_a_cheap_producer_with_a_large_result_is_recomputed():
    nodes = [Node("p", cheap=True), Node("a", ("p",), ("wa",)), Node("b", ("p",), ("wb",))]
    seconds, traffic = {"p": 0.001, "a": 0.05, "b": 0.05}, {"p": 0.01, "a": 0.0, "b": 0.0}
    step = step_of(nodes, seconds, traffic, {"wa": 5 * MB, "wb": MB}, Network.linear(0, 1e-8, 2))
    found = search(step).candidate
    assert [step.graph.names(region) for region in found.regions] == [["a"], ["b"]]
    assert step.graph.names(found.recomputed) == ["p"]


def test_a_fast_network_keeps_the_graph_whole():
    step = chain(6, Network.linear(1e-4, 1e-12, 2))
    assert search(step).candidate == step.graph.whole


def test_a_slow_network_gets_its_first_gradient_first():
    step = chain(6, Network.linear(1e-4, 2.5e-8, 2))
    found = search(step)
    assert step.graph.names(found.candidate.regions[0]) == ["g0"]
    assert found.step_seconds == pytest.approx(0.05 + 0.0102 + 0.15 + 0.01, rel=0.01)


def test_gradients_of_several_regions_travel_together_where_start_up_is_dear():
    step = chain(6, Network.linear(0.06, 1e-9, 2))
    each = step.graph.in_stages(1 << node for node in positions(step.graph.gradients))
    schedule = schedule_of(step, each)
    assert len(schedule.transfers) < 6
    assert step.seconds(each) == pytest.approx(schedule.step_seconds)
    assert step.seconds(each) < solve(step.workload(each), step.network, "wfbp", 2).step_seconds


def test_gradients_of_other_graphs_keep_their_places():
    others = [Gradient("before", MB, 0.03), Gradient("after", MB, 0.5)]
    step = chain(3, Network.linear(1e-4, 2e-8, 2), others=others)
    cut = step.graph.in_stages([step.graph.set_of(["g0"])])
    ready = {g.name: g.ready_seconds for g in step.workload(cut).gradients}
    assert list(ready) == ["before", "w0", "w1", "w2", "after"]
    assert ready["before"] == 0.03 and 0.5 < ready["after"] < 0.501
    simulated = simulate(schedule_of(step, cut), step.workload(cut), step.network)
    assert step.seconds(cut) == pytest.approx(simulated.step_seconds)


def test_compute_is_slower_while_the_link_works():
    def ready(busy_share):
        step = chain(3, Network.linear(0, 1e-8, 2), busy_share=busy_share)
        cut = step.graph.in_stages([step.graph.set_of(["g0"])])
        return [gradient.ready_seconds for gradient in step.workload(cut).gradients]

    first, *others = ready(0.0)
    assert ready(0.25) == pytest.approx([first, *(seconds + 0.25 * 0.01 for seconds in others)])


def test_a_loop_that_gives_a_gradient_rides_with_the_call_before_it():
    nodes = [Node("a", (), ("wa",)), Node("x", fusible=True), Node("b", ("x",), ("wb",))]
    nodes += [
        Node("bias", ("x",), ("c",), fusible=True),
        Node("late", ("b",), ("d",), fusible=True),
    ]
    graph = Graph(nodes)
    regions = graph.in_stages([graph.set_of(["a"])], riders=True).regions
    assert list(map(graph.names, regions)) == [["a", "x", "bias"], ["b", "late"]]


def test_search_is_seeded_and_reports_progress():
    step, seen = random_step(3, 12), []
    found = search(step, seed=5, progress=seen.append)
    assert found == search(step, seed=5)
    assert len(seen) == found.simulated - 1 and seen[-1] == found.step_seconds


def test_the_budget_ends_the_search():
    step = chain(40, Network.linear(1e-4, 2e-8, 2))
    assert search(step, 0.0).simulated == 1
    assert search(step, 0.05, progress=lambda _: time.sleep(0.05)).simulated <= 2


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "at least one node"),
        ([Node("a"), Node("a")], "two nodes are named 'a'"),
        ([Node("a", ("b",)), Node("b")], "'a' reads 'b', which does not come before it"),
        ([Node(str(index)) for index in range(9)], "9 nodes, and exhaustive search takes at most"),
    ],
)
def test_bad_graphs_are_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        all_candidates(Graph(nodes))
