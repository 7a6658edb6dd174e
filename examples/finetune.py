"""Fine-tunes a pretrained language model on text, alone or under horovodrun, torchrun or mpirun.

The ranks share each batch, so the loss is the same for any number of them.
"""

import argparse
import functools
import math
import os
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

import ascwfbp

try:
    import transformers
except ModuleNotFoundError as error:
    python = shlex.quote(sys.executable)
    sys.exit(f'{error}. Run: {python} -m pip install "transformers>=5,<6"')

MODEL = "distilbert/distilgpt2"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (%(default)s)")
    add("--text", type=Path, metavar="FILE", help="a UTF-8 file (Python's language reference)")
    add("--steps", type=int, default=35, help="tuning takes about 30 (%(default)s)")
    add("--batch", type=int, default=8, help="sequences a step, over all ranks (%(default)s)")
    add("--length", type=int, default=32, help="tokens in a sequence (%(default)s)")
    add("--lr", type=float, default=1e-4, help="AdamW's learning rate (%(default)s)")
    add("--save", type=Path, metavar="FOLDER", help="where rank 0 saves the model (nowhere)")
    args = parser.parse_args()
    for name, floor in (("steps", 0), ("batch", 0), ("length", 1), ("lr", 0)):
        if not floor < (value := getattr(args, name)) < math.inf:
            parser.error(f"--{name} is {value}. Give a finite number above {floor}.")
    if args.save:
        try:
            args.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make {args.save}: {error.strerror}. Give --save another folder.")
    return args


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Give --text a file that you can read.")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        sys.exit(f"{path} is not UTF-8 text: it holds byte {byte:#x}. Save it as plain UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} is binary or UTF-16: it holds zero bytes. Save it as plain UTF-8.")
    if not text.strip():
        sys.exit(f"{path} is empty. Give --text a file with text in it, or leave --text out.")
    return text


def load(name: str) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    """Ranks may download at once, because the Hub's cache locks each file."""
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # The Hub, the weights and the tokenizer each have their own types.
        sys.exit(
            f"Cannot load {name!r}: {error}\nGive --model a causal language model: a name on the "
            f"Hugging Face Hub, such as {MODEL}, or a folder from save_pretrained()."
        )
    if not tokenizer.encode("text", add_special_tokens=False):  # Missing files load as empty.
        sys.exit(f"{name} has no tokenizer. Add one with tokenizer.save_pretrained({name!r}).")
    return model, tokenizer


def cut(tokens: list[int], length: int, batch: int) -> torch.Tensor:
    """The text as rows of `length` tokens, enough for one batch at least."""
    if len(tokens) < batch * length:
        sys.exit(
            f"The text is too short: it has {len(tokens)} tokens, and a batch is {batch} x "
            f"{length}. Give a longer --text, or a smaller --batch or --length."
        )
    return torch.tensor(tokens).unfold(0, length, length)


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text) if args.text else "\n".join(topics.values())
    model, tokenizer = load(args.model)
    if args.length > (limit := getattr(model.config, "max_position_embeddings", math.inf)):
        sys.exit(f"--length is {args.length}, more than {args.model} takes. Give {limit} or less.")
    sequences = cut(tokenizer(text, verbose=False).input_ids, args.length, args.batch)

    rank, size = ascwfbp.rank(), ascwfbp.size()
    if args.batch < size:
        sys.exit(f"--batch is {args.batch}, but {size} ranks share it. Give {size} or more.")
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # As torchrun does, so that ranks do not fight over cores.
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", ascwfbp.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)

    model.to(device)
    model.eval()  # No dropout, whose masks would depend on the ranks. model.train() turns it on.
    ascwfbp.broadcast_parameters(model)
    adamw = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    optimizer = ascwfbp.Optimizer(adamw, named_parameters=model.named_parameters())

    def backward(batch: torch.Tensor) -> torch.Tensor:
        mine = batch[rank::size].to(device)
        weight = len(mine) * size / len(batch)  # 1, unless the ranks' shares are uneven.
        optimizer.zero_grad()
        logits = model(input_ids=mine[:, :-1]).logits
        loss = weight * torch.nn.functional.cross_entropy(logits.flatten(0, 1), mine[:, 1:].ravel())
        loss.backward()
        optimizer.clip_grad_norm_(1.0)  # Averages the gradients over the ranks, then clips.
        return loss.detach()

    order = torch.Generator().manual_seed(0)  # Every rank draws the same batches.
    for step in range(1, args.steps + 1):
        batch = sequences[torch.randint(len(sequences), (args.batch,), generator=order)]
        phase = "one process" if size == 1 else "tuning" if optimizer.tuning else "tuned schedule"
        loss = optimizer.step(functools.partial(backward, batch))  # The mean over the ranks.
        if rank == 0:  # In one write, since horovodrun labels each write.
            print(f"step {step:3}  loss {loss:.4f}  {phase}\n", end="", flush=True)

    if args.save and rank == 0:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
