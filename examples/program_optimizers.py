"""Adam and LAMB as programs: average the gradient, then update. Runs alone, or under a launcher."""

import torch

import ascwfbp
from ascwfbp import program as pg

BETA1, BETA2, EPS, DECAY = 0.9, 0.999, 1e-8, 0.01


def optimizer(length: int, lamb: bool = False) -> pg.Program:
    gradient = pg.input("gradient", (length,), pg.Local)
    weights = pg.input("weights", (length,), pg.Replicated)
    m, v = pg.state("m", (length,)), pg.state("v", (length,))
    lr, m_scale, v_scale = (pg.input(n, (), pg.Replicated) for n in ("lr", "m_scale", "v_scale"))

    mean = pg.all_reduce(gradient) / ascwfbp.size()
    m.lerp_(mean, 1 - BETA1)
    v.lerp_(mean * mean, 1 - BETA2)
    update = m * m_scale / ((v * v_scale).sqrt() + EPS)
    if lamb:
        update = update + DECAY * weights
        old, new = weights.norm(), update.norm()
        lr = lr * torch.where((old > 0) & (new > 0), old / new, 1)
    weights -= lr * update
    return pg.Program(weights)


def settings(step: int, lr: float) -> dict[str, float]:
    return {"lr": lr, "m_scale": 1 / (1 - BETA1**step), "v_scale": 1 / (1 - BETA2**step)}


def main() -> None:
    length = 1 << 18
    torch.manual_seed(ascwfbp.rank())
    for name in ("Adam", "LAMB"):
        run = optimizer(length, lamb=name == "LAMB").tune()
        weights = torch.ones(length)
        for step in range(1, 51):
            gradient = weights - (2 + 0.1 * torch.randn(length))  # Each rank sees a noisy 2.
            run(gradient=gradient, weights=weights, **settings(step, lr=0.03))
        if ascwfbp.rank() == 0:
            print(f"{name} ({run.schedule}) moved the weights from 1 to {weights.mean():.1f}")
            print(run, flush=True)


if __name__ == "__main__":
    main()
