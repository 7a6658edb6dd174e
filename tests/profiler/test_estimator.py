"""The estimators, their fitting and their file, on graphs written by hand."""

import dataclasses
import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from ascwfbp.profiler.operators import Machine, Operand, Operator, OperatorGraph, estimator
from ascwfbp.profiler.operators.estimators import NAMES, Estimator
from ascwfbp.profiler.operators.trained import SHIPPED, Trained, own_path
from ascwfbp.profiler.operators.training.choosing import random_regions
from ascwfbp.profiler.operators.training.samples import Sample
from ascwfbp.profiler.operators.training.scoring import Score, train

MACHINE = Machine(2e-6, 2e-11)
SHAPE, BYTES = (512, 512), 2**20
KINDS = {"mm": "matmul", "permute": "view", "sum": "reduction", "exp": "transcendental"}
SECONDS = {"mm": 3e-3, "permute": 0, "exp": 3e-4}


def graph_of(*calls):
    """Each call is "name target source...", and the last is returned."""
    operators = []
    for name, target, *sources in map(str.split, calls):
        reads = tuple(Operand(source, SHAPE, BYTES) for source in sources)
        kind, seconds = KINDS.get(target, "pointwise"), SECONDS.get(target, 7e-5)
        operators.append(
            Operator(name, f"aten.{target}.default", kind, reads, SHAPE, BYTES, 2**18, seconds)
        )
    return OperatorGraph(tuple(operators), frozenset([operators[-1].name]), MACHINE)


def random_graph(seed, size=40):
    rng, names, calls = random.Random(seed), ["x", "y"], []
    for number in range(size):
        target = rng.choice(["add", "mul", "mul", "exp", "mm", "permute"])
        sources = rng.sample(names[-4:], 1 if target in ("exp", "permute") else 2)
        names.append(f"n{number}")
        calls.append(" ".join([names[-1], target, *sources]))
    return graph_of(*calls)


def whole(graph):
    return graph.region(graph.positions)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCWFBP_CACHE", str(tmp_path))
    monkeypatch.delenv("ASCWFBP_ESTIMATOR", raising=False)


def test_what_others_read_leaves_a_region():
    graph = graph_of("a add x y", "b mul a x", "c mul b y", "d add c a")
    assert graph.region("abc").outputs == {"a", "c"}
    assert graph.region("abcd").outputs == {"d"}
    with pytest.raises(ValueError, match="no operator 'z'"):
        graph.region("az")
    with pytest.raises(ValueError, match="'d' is not in the region"):
        graph.region("ab", "d")


@pytest.mark.parametrize(
    ("calls", "members", "outputs", "tensors"),
    [
        (["a add x y", "b mul a x", "c mul b y"], "abc", None, 3),  # x and y are read once.
        (["a add x y", "v permute a", "c mul v v"], "avc", None, 3),
        (["a add x y", "v permute a", "c mul v v"], "av", None, 3),  # Leaves through its view.
        (["a add x y", "b mul a a", "c add a b"], "ab", None, 4),
        (["a add x y", "b mul a a", "c add a b"], "ab", "b", 3),  # c recomputes a.
        (["a add x y", "m mm a x", "c add m a"], "amc", None, 6),  # The product parts a from c.
    ],
)
def test_traffic_counts_the_tensors_that_reach_memory(calls, members, outputs, tensors):
    only_bytes = Estimator("traffic", {"traffic": np.array([0, 1, 0, 0])})
    (seconds,) = only_bytes.predict([graph_of(*calls).region(members, outputs)])
    assert seconds == pytest.approx(tensors * BYTES * MACHINE.seconds_per_byte)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_equals_its_regions_alone(name):
    graph = random_graph(0)
    regions = [graph.region([]), *random_regions(graph, 70, random.Random(0)), graph.region([])]
    alone = [estimator(name).predict([region])[0] for region in regions[:5]]
    together = estimator(name).predict(regions)
    assert together[:5] == pytest.approx(alone, rel=1e-4)
    assert together[0] == together[-1] == 0
    assert all(0 < seconds < math.inf for seconds in together[1:-1])
    assert estimator(name).predict([]) == []


@pytest.mark.parametrize("name", NAMES)
def test_a_machine_ten_times_slower_gets_ten_times_the_time(name):
    graph = random_graph(1)
    slower = OperatorGraph(
        tuple(dataclasses.replace(o, seconds=10 * o.seconds) for o in graph.operators),
        graph.outputs,
        Machine(10 * MACHINE.launch_seconds, 10 * MACHINE.seconds_per_byte),
    )
    fast, slow = estimator(name).predict([whole(graph), whole(slower)])
    assert slow == pytest.approx(10 * fast, rel=1e-4)


def test_the_shipped_network_knows_what_fusion_saves_and_what_it_cannot():
    predict = estimator("gnn").predict
    chain = graph_of("n0 add x y", *(f"n{i + 1} mul n{i} x" for i in range(5)))
    assert predict([whole(chain)])[0] < 0.6 * sum(
        predict([chain.region([n]) for n in chain.positions])
    )
    products = graph_of("n0 mm x y", *(f"n{i + 1} mm n{i} y" for i in range(999)))
    assert predict([whole(products)])[0] == pytest.approx(3.0, rel=0.15)


def test_cutting_a_large_graph_barely_changes_its_time():
    graph = random_graph(2, 1000)
    names = list(graph.positions)
    parts = [graph.region(names[start : start + 100]) for start in range(0, 1000, 100)]
    assert sum(estimator().predict(parts)) == pytest.approx(
        estimator().predict([whole(graph)])[0], rel=0.03
    )


def test_training_finds_a_law_that_the_plain_estimators_cannot_express():
    def law(region):
        costs = {"transcendental": 3, "matmul": 1}
        operators = [region.graph[name] for name in region.members]
        return sum(costs.get(o.kind, 0.1) * o.seconds for o in operators)

    samples = [
        Sample(f"model{seed}", region, (law(region),) * 2)
        for seed in range(2)
        for region in random_regions(random_graph(seed), 30, random.Random(0))
    ]
    trained, errors = train(samples, "by hand", 80)
    assert trained.default == "gnn"
    assert np.median(errors["gnn"]) < 0.1 < min(np.median(errors[n]) for n in ("sum", "traffic"))


def test_a_models_own_times_never_reach_its_score():
    regions = random_regions(random_graph(0), 10, random.Random(0))
    samples = [
        Sample(model, region, (factor * sum(region.graph[n].seconds for n in region.members),) * 2)
        for model, factor in (("one", 1), ("other", 2))
        for region in regions
    ]
    _, errors = train(samples, "by hand", 1)
    assert errors["sum"] == pytest.approx([1.0] * 10 + [0.5] * 10, abs=0.01)
    assert Score.of(errors["sum"]).share_within_14_percent == 0


def test_jobs_use_the_shipped_file_then_their_own(tmp_path, monkeypatch):
    shipped = Trained.load(SHIPPED)
    assert estimator().identity == shipped.estimator().identity
    dataclasses.replace(shipped, default="sum").save(own_path())
    assert estimator().name == "sum"
    dataclasses.replace(shipped, default="traffic").save(tmp_path / "other.json")
    monkeypatch.setenv("ASCWFBP_ESTIMATOR", str(tmp_path / "other.json"))
    assert (estimator().name, estimator("gnn").name) == ("traffic", "gnn")
    with pytest.raises(ValueError, match="no estimator 'gcn': use sum, traffic, gnn"):
        estimator("gcn")


def test_a_damaged_file_in_the_cache_is_only_a_warning():
    own_path().write_text(SHIPPED.read_text()[:500])
    with pytest.warns(UserWarning, match="using the shipped estimator.*truncated"):
        assert estimator().identity == estimator(SHIPPED).identity


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=2), "upgrade ascwfbp"),
        (lambda d: d.update(kind="schedule"), "not a fusion-estimator"),
        (lambda d: d.update(default=["gnn"]), "default must be one of"),
        (lambda d: d["weights"].pop(), "must list 'overhead' once, not 0 times"),
        (lambda d: d["weights"][0]["values"].pop(), "sum must have 2 values, not 1"),
        (lambda d: d["weights"][0].update(values=[math.nan, 1]), "not nan"),
        (lambda d: d["weights"][0].update(values=[-1, 1]), "not -1"),
        (lambda d: d["weights"][0].update(values=["1", 1]), "not '1'"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, damage, message):
    document = json.loads(SHIPPED.read_text())
    damage(document)
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        estimator(tmp_path / "bad.json")


def test_estimating_needs_no_torch():
    code = (
        "import sys, ascwfbp.profiler.operators as o; o.estimator(); exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
