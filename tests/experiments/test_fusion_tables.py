from experiments.tables.fusion import tables


def test_tables_compare_with_the_best_bucket_and_call_overlapping_ranges_a_tie():
    seconds = {"alone": 0.08, "eager": 0.101, "whole": 0.15, "ddp:1": 0.13, "ddp:2": 0.12}
    fusion = {"regions": [["a"], ["b"]], "recomputed": 0, "groups": 2, "search_seconds": 3.0}
    fusion["kept"] = "regions"
    result = {
        "model": "cnn",
        "bits_per_second": 10**9,
        "backward_seconds": 0.05,
        "wire_seconds": 0.05,
        "step_seconds": {
            n: [s - 0.002, s, s + 0.002] for n, s in {**seconds, "joint": 0.1}.items()
        },
        "fusion": {"joint": {**fusion, "step_seconds": 0.11, "profiled_step_seconds": 0.095}},
    }
    assert [line for line in tables([result]).splitlines() if "CNN" in line] == [
        "| CNN | 101 (99-103) | 150 (148-152) | 120 (118-122), 2 MiB | 100 (98-102) | 80 |",
        "| CNN | 1.00 Gb/s | 50 | 50 | 1.01x (tie) | 1.50x | 1.20x |",
        "| CNN | 2 | regions | 0 | 2 | 3.0 | 110 (+10.0%) | 95 (-5.0%) |",
    ]
