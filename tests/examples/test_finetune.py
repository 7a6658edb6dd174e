"""examples/finetune.py: on a pretrained model from the Hub, and on a tiny one in a folder."""

import contextlib
import io
import os
import re
import runpy
import shlex
import statistics
import sys
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers
from launching import ROOT, again, command, run, under
from simulating import needs_simulation, simulated

EXAMPLE = ROOT / "examples" / "finetune.py"
PROSE = "Zoë\u2019s café\n\n" + topics["types"][:4000]


def alone(*arguments):
    """What the script prints in this process."""
    argv, output = [str(EXAMPLE), *map(str, arguments)], io.StringIO()
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(output):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


def refusal(*arguments):
    with pytest.raises(SystemExit) as caught, contextlib.redirect_stderr(io.StringIO()) as errors:
        alone(*arguments)
    assert caught.value.code not in (0, None)
    return f"{errors.getvalue()}{caught.value.code}"


def losses(output):
    return [float(value) for value in re.findall(r"step +\d+  loss (\S+)", output)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GPT-2 with dropout, as pretrained ones have."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([PROSE], 400)
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), resid_pdrop=0.1, **sizes, **ends)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def hub():
    import huggingface_hub

    url = huggingface_hub.hf_hub_url("distilbert/distilgpt2", "config.json")
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=30)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")


@pytest.mark.parametrize(
    "setting", [under("horovod-gloo", 2), again("torchrun", 3), again("mpirun", 2)]
)
def test_uneven_shares_learn_as_one_process_up_to_the_tuned_schedule(tmp_path, tiny, setting):
    options = ["--model", tiny, "--batch", 5, "--lr", 3e-3]
    outcome = run(command(*setting, EXAMPLE, *options, "--save", "tuned"), tmp_path)
    assert outcome.status == 0, outcome.output
    curve = losses(outcome.output)
    assert curve == pytest.approx(losses(alone(*options)), abs=1e-3)
    assert len(curve) == 35 and statistics.mean(curve[-5:]) < 0.9 * curve[0]

    tuned_from = int(re.search(r"tuning is finished: from step (\d+)", outcome.output)[1])
    on_schedule = re.findall(r"step +(\d+)  loss \S+  tuned schedule", outcome.output)
    assert on_schedule and list(map(int, on_schedule)) == list(range(tuned_from, 36))

    (resumed,) = losses(alone("--model", tmp_path / "tuned", "--batch", 5, "--steps", 1))
    assert resumed < 0.9 * curve[0]


@pytest.mark.parametrize("setting", [again("torchrun", 2), again("horovod-gloo", 2)])
def test_the_pretrained_model_learns_a_file_as_one_process(tmp_path, hub, setting):
    (tmp_path / "prose.txt").write_text(PROSE[:200], encoding="utf-8")
    options = ["--text", tmp_path / "prose.txt", "--steps", 4, "--batch", 3, "--length", 12]
    outcome = run(command(*setting, EXAMPLE, *options), tmp_path, 400)
    assert outcome.status == 0, outcome.output
    curve = losses(outcome.output)
    assert curve == pytest.approx(losses(alone(*options)), abs=2e-3)
    assert len(curve) == 4 and curve[-1] < curve[0] < 8  # Untrained, it would be near 11.


@needs_simulation
@pytest.mark.parametrize("setting", [again("horovod-gloo", 2)])
def test_on_simulated_gpus_it_learns_the_same_over_nccl(tmp_path, tiny, setting):
    options = ["--model", tiny, "--steps", 10, "--lr", 3e-3]
    outcome = run(command(*setting, EXAMPLE, *options), tmp_path, 300, **simulated())
    assert outcome.status == 0 and "over nccl" in outcome.output, outcome.output
    assert losses(outcome.output) == pytest.approx(losses(alone(*options)), abs=1e-3)


@pytest.mark.parametrize("setting", [under("horovod-gloo", 2), again("mpirun", 2)])
def test_a_batch_smaller_than_the_job_ends_it(tmp_path, tiny, setting):
    outcome = run(command(*setting, EXAMPLE, "--model", tiny, "--batch", 1), tmp_path)
    assert outcome.status not in (0, None), outcome.output
    assert "--batch is 1, but 2 ranks share it. Give 2 or more." in outcome.output


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_saved_another_way_gives_the_same_loss(tmp_path, tiny, encoding, newline):
    (tmp_path / "clean.txt").write_text(PROSE, encoding="utf-8")
    (tmp_path / "other.txt").write_text(PROSE, encoding=encoding, newline=newline)
    clean, other = (
        losses(alone("--model", tiny, "--steps", 2, "--text", tmp_path / name))
        for name in ("clean.txt", "other.txt")
    )
    assert len(clean) == 2 and other == clean


FILES = {
    "utf-16": (PROSE.encode("utf-16"), "not UTF-8 text.* 0xff. Save it as plain UTF-8"),
    "utf-16-without-a-mark": ("plain words".encode("utf-16-le"), "binary or UTF-16.* Save it"),
    "cp1252": (PROSE.encode("cp1252", "replace"), "not UTF-8 text.* 0xeb. Save it"),
    "binary": (bytes(range(128)), "binary or UTF-16"),
    "empty": (b"", "is empty. Give --text"),
    "blank": (b"\xef\xbb\xbf \r\n", "is empty. Give --text"),
    "short": (b"a", "too short: it has 1 tokens, and a batch is 8 x 32. Give a longer --text"),
}


@pytest.mark.parametrize(("data", "message"), FILES.values(), ids=FILES)
def test_a_bad_file_is_refused(tmp_path, tiny, data, message):
    (tmp_path / "bad.txt").write_bytes(data)
    assert re.search(message, refusal("--model", tiny, "--text", tmp_path / "bad.txt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text missing.txt", "Cannot read missing.txt: No such file"),
        ("--text .", r"Cannot read \.: Is a directory"),
        ("--model ./no/such/folder", "Cannot load './no/such/folder'.*Give --model"),
        ("--model .", r"Cannot load '\.'.*Give --model"),
        ("--save file", "cannot make file: File exists"),
        ("--steps 0", "--steps is 0. Give a finite number above 0"),
        ("--steps many", "--steps: invalid int value: 'many'"),
        ("--batch -1", "--batch is -1"),
        ("--length 1", "--length is 1. Give a finite number above 1"),
        ("--length 65", "--length is 65.* Give 64 or less"),
        ("--lr nan", "--lr is nan"),
        ("--lr inf", "--lr is inf"),
    ],
)
def test_a_bad_argument_is_refused(tmp_path, monkeypatch, tiny, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert re.search(message, refusal("--model", tiny, *arguments.split()), re.DOTALL)


def test_a_model_saved_without_its_tokenizer_is_refused(tmp_path, tiny):
    transformers.AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(tmp_path)
    assert "has no tokenizer. Add one with tokenizer.save_" in refusal("--model", tmp_path)


def test_without_transformers_it_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    words = shlex.split(refusal().partition("Run: ")[2])
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert f'examples = ["{words[4]}"' in (ROOT / "pyproject.toml").read_text()
