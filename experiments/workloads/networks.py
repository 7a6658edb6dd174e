"""The models that really train. Each takes a batch and returns its loss."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.functional import cross_entropy

VOCABULARY, WIDTH, DEPTH, LENGTH = 512, 256, 8, 64
CLASSES = 10


class Transformer(nn.Module):
    """A small language model that predicts each next token."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device)
        places = torch.arange(LENGTH, device=text.device)
        hidden = self.positions(places) + self.tokens(text[:, :-1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self.network(images), labels)


class Pooled(nn.Module):
    """BERT, with the features of its pooled output as the classes' scores."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.bert(text).pooler_output
        return scores


class Crumbs(nn.Module):
    """Tiny tensors and next to no arithmetic, which leaves only the cost of each tensor."""

    def __init__(self, count: int) -> None:
        super().__init__()
        for index in range(count):
            self.register_parameter(f"crumb{index}", nn.Parameter(torch.zeros(16)))

    def forward(self, factor: torch.Tensor) -> torch.Tensor:
        return torch.stack(list(self.parameters())).sum() * factor


def cnn() -> nn.Module:
    """Twelve convolutions in the manner of VGG, for images of 32 x 32."""
    layers, before = nn.Sequential(), 3
    for width in (32, 64, 128, 384):
        for _ in range(3):
            convolution = nn.Conv2d(before, width, 3, padding=1, bias=False)
            layers.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU()))
            before = width
        layers.append(nn.MaxPool2d(2))
    return layers.extend([nn.Flatten(), nn.Linear(before * 4, CLASSES)])


def paper_model(name: str, batch: int) -> tuple[nn.Module, torch.Tensor]:
    """A model of the ASC-WFBP paper with random weights, and a random input for it."""
    try:
        if name == "bert-base":
            from transformers import BertConfig, BertModel

            config = BertConfig()
            return BertModel(config), torch.randint(config.vocab_size, (batch, 128))
        from pytorchcv.models.densenet import densenet201
        from pytorchcv.models.inceptionv4 import inceptionv4
        from pytorchcv.models.resnet import resnet152b
    except ImportError as error:
        raise SystemExit(
            f"{name} needs {error.name}. On every host, run: "
            "pip install transformers requests && pip install --no-deps pytorchcv==0.0.74"
        ) from None
    build, side = {
        "resnet152": (resnet152b, 224),
        "densenet201": (densenet201, 224),
        "inceptionv4": (inceptionv4, 299),
    }[name]
    return build(), torch.randn(batch, 3, side, side)
