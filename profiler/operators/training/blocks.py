"""The blocks of the built-in models. Each keeps the shape of its input."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Block(nn.Module):
    def __init__(self, width: int, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.scale = nn.Parameter(torch.ones(width))

    def run(self, layer: int, x: Tensor) -> Tensor:
        y: Tensor = self.layers[layer](x)
        return y


def _linears(*sizes: tuple[int, int]) -> list[nn.Module]:
    return [nn.Linear(*size) for size in sizes]


def _heads(x: Tensor) -> tuple[Tensor, ...]:
    return x.reshape(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4).unbind()


class Gpt(_Block):
    def __init__(self, w: int) -> None:
        linears = _linears((w, 3 * w), (w, w), (w, 4 * w), (4 * w, w))
        super().__init__(w, *linears, nn.LayerNorm(w), nn.LayerNorm(w))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _heads(self.run(0, self.run(4, x)))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        mixed = scores.masked_fill(future, -1e9).softmax(-1) @ v
        x = x + self.run(1, mixed.transpose(1, 2).flatten(2))
        return x + self.run(3, F.gelu(self.run(2, self.run(5, x)), approximate="tanh"))


class Llama(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, *_linears((w, 3 * w), (w, w), (w, 4 * w), (2 * w, w)))

    def norm(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.scale

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _heads(self.run(0, self.norm(x)))
        places, rates = (torch.arange(n, device=x.device) for n in q.shape[-2:])
        angles = places[:, None] / (1 + rates)

        def rotate(t: Tensor) -> Tensor:
            first, second = t.chunk(2, -1)
            return t * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.run(1, mixed.transpose(1, 2).flatten(2))
        gate, up = self.run(2, self.norm(x)).chunk(2, -1)
        return x + self.run(3, F.silu(gate) * up)


def _normed(given: int, made: int, kernel: int, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(given, made, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(made))


class Residual(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, _normed(w, w, 3), _normed(w, w, 3))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.run(1, F.relu(self.run(0, x))))


class Mobile(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, _normed(w, w, 3, groups=w), nn.Conv2d(w, w, 1), _normed(w, w, 1))

    def forward(self, x: Tensor) -> Tensor:
        y = F.hardswish(self.run(0, x))
        return x + self.run(2, y * self.run(1, y.mean((2, 3), keepdim=True)).sigmoid())


class ConvNext(_Block):
    def __init__(self, w: int) -> None:
        mixing = nn.Conv2d(w, w, 3, padding=1, groups=w)
        super().__init__(w, mixing, nn.LayerNorm(w), *_linears((w, 2 * w), (2 * w, w)))

    def forward(self, x: Tensor) -> Tensor:
        y = self.run(1, self.run(0, x).permute(0, 2, 3, 1))
        return x + (self.run(3, F.gelu(self.run(2, y))) * self.scale).permute(0, 3, 1, 2)


class Diffusion(_Block):
    def __init__(self, w: int) -> None:
        convolutions = nn.Conv2d(w, w, 3, padding=1), nn.Conv2d(w, w, 1)
        super().__init__(w, *convolutions, nn.GroupNorm(4, w), nn.GroupNorm(4, w))

    def forward(self, x: Tensor) -> Tensor:
        y = self.run(0, F.silu(self.run(2, x)))
        return x + self.run(1, F.silu(self.run(3, y) * (1 + self.scale[:, None, None])))


class Dense(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, _normed(w, w // 2, 3), _normed(w + w // 2, w, 1))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.cat([x, F.leaky_relu(self.run(0, x))], 1)
        return F.avg_pool2d(F.relu(self.run(1, y)), 3, 1, 1)


class Lstm(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, *_linears((w, 4 * w)))

    def forward(self, x: Tensor) -> Tensor:
        hidden = cell = x[: len(x) // 2]
        for _ in range(3):
            enter, forget, show, new = self.run(0, hidden).chunk(4, 1)
            cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
            hidden = show.sigmoid() * cell.tanh()
        return hidden


class Highway(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, *_linears((w, w)), nn.LayerNorm(w))

    def forward(self, x: Tensor) -> Tensor:
        gate = (x * self.scale).sigmoid()
        return self.run(1, gate * F.mish(self.run(0, x)) + (1 - gate) * x)


class Coupling(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, *_linears((w // 2, w)))

    def forward(self, x: Tensor) -> Tensor:
        kept, changed = (x * self.scale).chunk(2, 1)
        stretch, shift = self.run(0, F.softplus(kept)).chunk(2, 1)
        return torch.cat([changed * stretch.clamp(-2, 2).exp() + shift, kept], 1)


class Oscillator(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, *_linears((w, w)))

    def forward(self, x: Tensor) -> Tensor:
        speed = self.run(0, x)
        speed = speed + 0.1 * (self.scale * (1 - x * x) * speed - x)
        return (x + 0.1 * speed / (1 + speed.abs())).sin()


class Variational(_Block):
    def __init__(self, w: int) -> None:
        super().__init__(w, *_linears((w, w), (w // 2, w)))

    def forward(self, x: Tensor) -> Tensor:
        mean, spread = self.run(0, F.relu(x)).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (spread / 2).exp()
        surprise = (mean.square() + spread.exp() - spread).mean(1, keepdim=True)
        return F.normalize(self.run(1, code)) * self.scale + surprise
