"""Models for `ascwfbp layout`. Each function returns a model and one step's whole batch.

ascwfbp layout examples/layout_models.py:wide --devices 4
"""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm1(x)
        query, key, value = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.down(functional.gelu(self.up(self.norm2(x))))
        return result


class Transformer(nn.Module):
    """A language model that returns its loss, so that no device needs all the logits."""

    def __init__(self, words: int, length: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.blocks(self.words(tokens) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def wide() -> tuple[nn.Module, torch.Tensor]:
    """Dense layers whose gradients far outweigh their activations."""
    layers = [nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(4096, 10)), torch.randn(256, 1024)


def vgg() -> tuple[nn.Module, torch.Tensor]:
    """VGG-11: convolutions that suit data parallelism, then dense layers that do not."""
    layers: list[nn.Module] = []
    channels = 3
    for widths in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in widths:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    layers += [nn.Flatten(), nn.Linear(512 * 49, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(4096, 1000)), torch.randn(256, 3, 224, 224)


def transformer_7b() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    """7.0 billion parameters, and a million tokens a step."""
    tokens = torch.zeros(512, 2048, dtype=torch.long)
    model = Transformer(words=65536, length=2048, width=4096, heads=32, layers=32)
    return model.to(torch.bfloat16), (tokens, tokens.clone())
