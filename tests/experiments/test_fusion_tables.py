from experiments.tables.fusion import tables


def result_of(seconds, facts):
    rounds = {name: [s - 0.002, s, s + 0.002] for name, s in seconds.items()}
    return {"model": "t5", "bits_per_second": 10**9, "step_seconds": rounds, "facts": facts}


def test_tables_compare_with_the_better_ddp_and_say_what_ran():
    seconds = {"ddp:2": 0.13, "compiled ddp:2": 0.12, "wrapper": 0.119, "overlap": 0.1}
    usual = {"extra_seconds": 30.0, "losses": [2.0, 1.0], "regions": 3}
    facts = {
        "torch.compile": {"extra_seconds": 20.0},
        "ddp:2": {"losses": [2.0, 1.25]},
        "wrapper": usual | {"kept": "eager"},
        "overlap": usual | {"kept": "regions"},
    }
    lines = tables([result_of(seconds | {"eager": 0.11}, facts)]).splitlines()
    assert [line for line in lines if "T5" in line or "mean" in line] == [
        "| T5 | 1.00 | 130 (128-132) | 120 (118-122) | 119 (117-121) | 100 (98-102) "
        "| 110 (108-112) |",
        "| T5 | 1.01x (tie), eager | 1.20x, 3 regions |",
        "| Geometric mean | 1.01x | 1.20x |",
        "| T5 | 20 | 30 | 30 | 2.5e-01 |",
    ]


def test_estimators_have_a_column_each():
    seconds = {"regions:sum": 0.1, "regions:gnn": 0.09}
    text = tables([result_of(seconds, {name: {"regions": 4} for name in seconds})])
    assert text.endswith("| T5 | 100 (98-102), 4 regions | 90 (88-92), 4 regions |")
