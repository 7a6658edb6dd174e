"""A model-parallel transformer layer, trained for some steps. Runs alone, or under a launcher."""

import torch
from torch import nn
from torch.nn import functional as F

import ascwfbp
from ascwfbp import program as pg


def feed_forward(tokens: int, width: int, hidden: int, dropout: float) -> pg.Program:
    """Each rank has some of the hidden units."""
    x = pg.input("x", (tokens, width), pg.Replicated)
    w1, b1 = pg.input("w1", (width, hidden), pg.Sliced(1)), pg.input("b1", (hidden,), pg.Sliced(0))
    w2, b2 = pg.input("w2", (hidden, width), pg.Sliced(0)), pg.input("b2", (width,), pg.Replicated)
    inner = F.gelu(F.layer_norm(x, (width,)) @ w1 + b1)
    return pg.Program(x + F.dropout(pg.all_reduce(inner @ w2) + b2, dropout))


def into_heads(tokens: int, width: int) -> pg.Program:
    x = pg.input("x", (tokens, width), pg.Replicated)
    normal = F.layer_norm(x, (width,))
    return pg.Program(*(normal @ pg.input(name, (width, width), pg.Sliced(1)) for name in "qkv"))


def out_of_heads(tokens: int, width: int, dropout: float) -> pg.Program:
    x = pg.input("x", (tokens, width), pg.Replicated)
    heads = pg.input("heads", (tokens, width), pg.Sliced(1))
    w, b = pg.input("w", (width, width), pg.Sliced(0)), pg.input("b", (width,), pg.Replicated)
    return pg.Program(x + F.dropout(pg.all_reduce(heads @ w) + b, dropout))


class Layer(nn.Module):
    """Attention itself needs no other rank, so it is plain torch between two programs."""

    def __init__(self, tokens: int, width: int, head_width: int, dropout: float) -> None:
        super().__init__()

        def weight(rows: int, columns: int, dim: int) -> nn.Parameter:
            whole = torch.randn(rows, columns) / rows**0.5
            return nn.Parameter(pg.Sliced(dim).part(whole, ascwfbp.rank(), ascwfbp.size()))

        self.head_width = head_width
        self.q, self.k, self.v = (weight(width, width, 1) for _ in range(3))
        self.w, self.b = weight(width, width, 0), nn.Parameter(torch.zeros(width))
        self.w1, self.w2 = weight(width, 4 * width, 1), weight(4 * width, width, 0)
        self.b1, self.b2 = (nn.Parameter(torch.zeros(n)) for n in (len(self.w2), width))
        self.before = into_heads(tokens, width).tune()
        self.after = out_of_heads(tokens, width, dropout).tune()
        self.feed = feed_forward(tokens, width, 4 * width, dropout).tune()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.before(x=x, q=self.q, k=self.k, v=self.v)
        q, k, v = (part.unflatten(1, (-1, self.head_width)).transpose(0, 1) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
        x = self.after(x=x, heads=heads, w=self.w, b=self.b)
        y: torch.Tensor = self.feed(x=x, w1=self.w1, b1=self.b1, w2=self.w2, b2=self.b2)
        return y


def main() -> None:
    torch.manual_seed(0)  # The ranks share one model and one batch.
    tokens, width = 128, 64 * ascwfbp.size()
    layer = Layer(tokens, width, head_width=32, dropout=0.1)
    x, target = torch.randn(2, tokens, width)
    optimizer = torch.optim.Adam(layer.parameters(), lr=3e-3)
    for step in range(1, 31):
        optimizer.zero_grad()
        loss = F.mse_loss(layer(x), target)
        loss.backward()
        optimizer.step()
        if ascwfbp.rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)
    if ascwfbp.rank() == 0:
        print(layer.feed, flush=True)


if __name__ == "__main__":
    main()
