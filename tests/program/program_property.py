"""Runs one random program under random schedules on this rank, and checks all that it leaves."""

import torch
from program.program_random import RandomProgram
from torch.testing import assert_close

from ascwfbp import program as pg


def check_seed(seed, rank, size, schedules=2, kernels=False):
    """Returns the transformations that were applied."""
    case = RandomProgram(seed, size)
    weights = [case.draw(value.handle) for value in case.outputs]
    plain = observe(case, case.program, weights, rank, kernels=False)
    if "dropout" not in str(case.program):
        assert_close(plain, expect(case, weights, rank), msg=explain(seed, case.program))
    applied = []
    for _ in range(schedules):
        program, steps = case.schedule()
        assert_close(
            observe(case, program, weights, rank, kernels), plain, msg=explain(seed, program)
        )
        applied += steps
    return applied


def explain(seed, program):
    return lambda message: f"{message}\nseed {seed}:\n{program}"


def observe(case, program, weights, rank, kernels):
    run = program.compile(kernels=kernels, timeout=60)
    inputs, state = {}, {}
    for name, (value, first, is_state) in case.sources.items():
        if (part := case.held(value.handle, first, rank)) is not None:
            (state if is_state else inputs)[name] = part.detach().clone()
    run.load_state_dict({**run.state_dict(), "state": state})
    for tensor in inputs.values():
        tensor.requires_grad_(not case.updating)
    results = run(**inputs)
    results = results if isinstance(results, tuple) else (results,)
    seen, loss = {**inputs, **run.state_dict()["state"]}, 0
    for index, (value, weight) in enumerate(zip(case.outputs, weights, strict=True)):
        part = case.held(value.handle, weight, rank)
        loss = loss + (results[index] * (0 if part is None else part)).sum()
        if part is not None:
            seen[f"output {index}"] = results[index]
    if not case.updating:
        loss.backward()
        seen.update({f"{name}.grad": _or_zero(t.grad, t) for name, t in inputs.items()})
    return seen


def expect(case, weights, rank):
    seen = {name: case.held(v.handle, v.wholes, rank) for name, (v, _, _) in case.sources.items()}
    loss = 0
    for index, (value, weight) in enumerate(zip(case.outputs, weights, strict=True)):
        seen[f"output {index}"] = case.held(value.handle, value.wholes, rank)
        terms = [(whole * w).sum() for whole, w in zip(value.wholes, weight, strict=True)]
        loss = loss + (sum(terms) if value.handle.layout == pg.Local else terms[0])
    if not case.updating:
        loss.backward()
        for name, (value, first, _) in case.sources.items():
            gradients = [_or_zero(whole.grad, whole) for whole in first]
            seen[f"{name}.grad"] = case.held(value.handle, gradients, rank)
    return {name: tensor for name, tensor in seen.items() if tensor is not None}


def _or_zero(gradient, like):
    return torch.zeros_like(like) if gradient is None else gradient
