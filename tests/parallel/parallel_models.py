"""Tiny models. Each maker returns a model, a function from a seed to a batch, and a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

WORDS = 64


@dataclass
class Task:
    build: Callable
    batch: Callable  # (rows, generator) -> (inputs, target)
    loss: Callable = functional.cross_entropy

    def model(self, seed=0):
        torch.manual_seed(seed)
        return self.build()

    def data(self, seed, rows=8):
        return self.batch(rows, torch.Generator().manual_seed(seed))


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def labelled(*shape):
    def batch(rows, generator):
        x = torch.randn(rows, *shape, generator=generator)
        return x, torch.randint(4, (rows,), generator=generator)

    return batch


def mlp(width=16):
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(width, 4))


def vgg(norm=False):
    layers = []
    for before, after in ((3, 8), (8, 8), (8, 16)):
        layers += [nn.Conv2d(before, after, 3, padding=1), *[nn.BatchNorm2d(after)] * norm]
        layers += [nn.ReLU(inplace=True), *[nn.MaxPool2d(2)] * (before == 8)]
    head = [nn.Linear(64, 32), nn.ReLU(inplace=True), nn.Dropout(0.0), nn.Linear(32, 4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), *head)


def bert(width=16):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "max_position_embeddings": 16}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(
        vocab_size=WORDS, num_hidden_layers=2, num_attention_heads=4, **sizes, **dropout
    )
    return BertForMaskedLM(config)


def gpt2(width=16):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": width, "n_layer": 2, "n_head": 4, "n_positions": 16}
    dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes, **dropout)
    return GPT2LMHeadModel(config)


def sentences(rows, generator, length=8):
    """Each row has two padded words, and the first rows have fewer labels than the rest."""
    ids = torch.randint(WORDS, (rows, length), generator=generator)
    gaps = torch.randint(1, length - 1, (rows, 1), generator=generator)
    mask = torch.ones_like(ids).scatter(1, torch.cat([gaps, gaps + 1], 1), 0)
    labels = ids.masked_fill(mask == 0, -100)
    labels[: rows // 2, 3:] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}, None


def own_loss(output, target=None):
    return output.loss


class Menagerie(nn.Module):
    """One of nearly every operator that has a rule, and some that have none."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(16, 8, padding_idx=9)
        self.up = nn.ConvTranspose2d(4, 8, 2, stride=2)
        self.grouped = nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.norms = nn.Sequential(nn.GroupNorm(2, 8), nn.BatchNorm2d(8), nn.InstanceNorm2d(8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.recurrent = nn.GRU(8, 8, batch_first=True)
        self.norm = nn.RMSNorm(8)
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)
        self.unused = nn.Linear(4, 4)
        self.head = nn.Linear(8, 4)
        self.register_buffer("weights", torch.rand(4) + 0.5)

    def forward(self, image, ids, labels):
        y = self.grouped(self.up(image))
        y = self.norms(y) + functional.interpolate(functional.avg_pool2d(y, 2), scale_factor=2)
        y = functional.pad(y, (1, 1))[..., 1:-1].mean(-1).permute(0, 2, 1)
        x = self.words(ids) + y
        x += self.attention(x, x, x)[0]
        a, b = self.norm(x).chunk(2, -1)
        x = torch.cat([-b, a], -1) @ self.mix.t() + self.recurrent(x)[0]
        scores = torch.einsum("bsd,btd->bst", x, x).tril().softmax(-1)
        x = torch.baddbmm(x, scores, x) + torch.stack(x.unbind(1)[::-1], 1).cumsum(1)
        x = torch.where(x > 0, x, x.detach() * x.std(-1, keepdim=True)) - x.max(1, True).values
        x = (
            x
            + x[:, :1].repeat(1, 4, 1)
            + x.gather(1, ids.remainder(4)[..., None])
            + self.mix[ids % 8]
        )
        x[:, 1:3] *= 0.5
        x[..., 0] = y[..., 1]
        with torch.no_grad():
            scale = x.abs().sum() / x.numel()
        logits = self.head(x.sum(1) / scale)
        loss = functional.cross_entropy(logits, labels, self.weights, ignore_index=0)
        return {"logits": logits, "loss": loss + functional.mse_loss(y, x) / 10, "name": "kept"}


def menagerie_batch(rows, generator):
    image, labels = labelled(4, 2, 2)(rows, generator)
    ids = torch.randint(16, (rows, 4), generator=generator)
    return {"image": image, "ids": ids, "labels": labels}, None


TASKS = {
    "mlp": Task(mlp, labelled(16)),
    "vgg": Task(vgg, labelled(3, 8, 8)),
    "bert": Task(bert, sentences, own_loss),
    "gpt2": Task(gpt2, sentences, own_loss),
}
NORMED = Task(lambda: vgg(norm=True), labelled(3, 8, 8))
MENAGERIE = Task(
    Menagerie, menagerie_batch, lambda out, target=None: out["loss"] + out["logits"].square().mean()
)
