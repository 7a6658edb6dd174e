import json
import subprocess
import sys
from pathlib import Path

import pytest
from parallel.zoo import ZOO

from ascwfbp.commands.cli import main
from ascwfbp.commands.layout.machine import parse_memory
from ascwfbp.solver.layout import Plan

EXAMPLES = Path(__file__).parents[2] / "examples"
WIDE = f"{EXAMPLES / 'layout_models.py'}:wide"
LOG = str(EXAMPLES / "all_reduce_perf.txt")
BUILDERS = """
import torch
def real():
    print("chatter")
    return torch.nn.Linear(8, int(torch.tensor([8]))), torch.ones(4, 8)
def bare():
    return torch.nn.Linear(8, 8)
def mismatched():
    return torch.nn.Linear(8, 8), torch.ones(4, 9)
"""


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("builders.py").write_text(BUILDERS)
    return lambda *words: (main(["layout", *words]), *capsys.readouterr())


def test_the_symbolic_plan_is_printed_with_its_formulas(command):
    status, out, _ = command(WIDE, "--devices", "6", "--memory", "40GB", "--formulas")
    assert status == 0
    assert "Search: symbolic" in out and "TFLOP" not in out
    assert "computation     2*batch*n*k/(p_batch*p_n*p_k)" in out


def test_a_network_file_gives_seconds_json_and_a_saved_plan(command):
    options = ["--devices", "4", "--network", LOG, "--json", "--output", "plan.json"]
    status, out, _ = command(WIDE, *options)
    answer, plan = json.loads(out), Plan.load("plan.json")
    assert status == 0 and Plan.from_json(json.dumps(answer["plan"])) == plan
    assert plan.seconds == min(total["seconds"] for total in answer["totals"].values())
    assert answer["totals"]["data parallel"]["sent_bytes"] == 1.5 * 4 * 21_020_682 + 7680
    assert [layer["name"] for layer in answer["layers"]] == ["0", "2", "4"]
    assert "Between nodes: 1.17 GB/s" in answer["notes"][1]


def test_a_builder_that_needs_real_tensors_is_told_the_option(command):
    status, _, err = command("builders.py:real", "--devices", "2")
    assert status == 2 and "builders.py, line 5" in err and "add --real-weights" in err
    status, out, _ = command("builders.py:real", "--devices", "2", "--real-weights", "--json")
    assert status == 0 and json.loads(out)["plan"]["mesh"] == [2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([WIDE, "--memory", "10MB", "--output", "plan.json"], "MB too much"),
        ([WIDE, "--memory", "40"], "--memory must be a size"),
        ([WIDE, "--per-node", "3"], "do not fill nodes of 3"),
        ([WIDE, "--tflops", "nan"], "--tflops must be"),
        ([WIDE, "--network", LOG, "--bandwidth", "1Gbit"], "not both"),
        ([WIDE, "--inside-run", "1"], "give --inside-network FILE"),
        ([WIDE, "--network", "missing.txt"], "missing.txt"),
        ([WIDE, "--output", "missing/plan.json"], "a folder that exists"),
        (["builders.py:real", "--output", "builders.py"], "would overwrite"),
        (["builders.py:bare"], "Return (model, inputs)"),
        (["builders.py:mismatched"], "ascwfbp layout: "),
        ([WIDE, "--batch", "4"], "leave out --batch"),
        (["builders.py"], "names no function"),
        (["."], "gives no Hugging Face configuration"),
        (["no_such_module:build"], "No module named"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(command, words, message):
    status, out, err = command(*words, "--devices", "4")
    assert (status, out) == (2, "") and message in err
    assert not Path("plan.json").exists() and Path("builders.py").read_text() == BUILDERS


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_a_hugging_face_model_is_planned_from_its_configuration(command, name):
    model = ZOO[name].model()
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file("config.json")
    status, out, _ = command("config.json", "--devices", "2", "--batch", "4", "--json")
    answer = json.loads(out)
    assert status == 0 and answer["notes"][0].startswith(f"{type(model).__name__} in float32")
    assert {"data parallel", "fully sharded"} <= answer["totals"].keys()


def test_a_decoder_that_only_fits_in_shards_is_sharded(command):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 4}
    sizes["dtype"] = "bfloat16"
    Path("config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    options = ["--devices", "8", "--memory", "4GB", "--split-batch", "--output", "plan.json"]
    status, out, _ = command(".", *options)
    plan = Plan.load("plan.json")
    assert status == 0 and "8 devices: fully sharded, in 6 blocks" in out and "bfloat16" in out
    weights = 2 * (4 * (4 * 4096 + 3 * 11008) * 4096 + 2 * 32000 * 4096)
    assert 2 * 7 / 8 * weights < plan.sent_bytes < 3 * 7 / 8 * weights
    assert 4 * weights / 8 < plan.memory_bytes <= 4e9 and plan.format_version == 2


def test_memory_is_read_in_the_usual_units():
    sizes = {"40GB": 40e9, "80 GiB": 80 * 2**30, "1.5tb": 1.5e12, "1TiB": 2**40, "40e9": 40e9}
    assert {text: parse_memory(text) for text in sizes} == sizes
    for text in ("40Gb", "-1GB", "inf", "1.2.3GB", "0GB", ""):
        with pytest.raises(ValueError, match="--memory must be a size"):
            parse_memory(text)


def test_the_planner_does_not_import_torch():
    code = "import sys, ascwfbp.commands.layout.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
