import random

import pytest
import torch

from ascwfbp.wire import codec_for, has_kernels, is_coded
from ascwfbp.wire.codecs import in_operators
from ascwfbp.wire.compiled import Compiled
from ascwfbp.wire.formats import BITS, BLOCK, room

LENGTHS = (0, 1, 63, 127, 128, 129, 1000)
INF, NAN = float("inf"), float("nan")


@pytest.fixture(
    params=[(kind, wire) for kind in ("compiled", "operators") for wire in BITS], ids=str
)
def codec(request):
    kind, wire = request.param
    return Compiled(wire, 0) if kind == "compiled" else in_operators(wire, "cpu", 0)


def normal(length, seed=0):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed))


def encoded(codec, values):
    """The bytes after those that it says it has filled must stay as they were."""
    size = room(codec.wire, len(values))
    data = torch.full((size + 64,), 0xA5, dtype=torch.uint8, device=values.device)
    length = codec.encode(values, data)
    assert length <= size and (data[length:] == 0xA5).all()
    return data, length


def decoded(codec, data, length):
    values = torch.full((length + 8,), 7.0, device=data.device)
    codec.decode(data, values[:length])
    assert (values[length:] == 7).all()
    return values[:length]


def through(codec, values):
    return decoded(codec, encoded(codec, values)[0], len(values))


def widest_error(wire, values):
    if wire == "bf16":
        return values.abs() * 2**-7
    blocks = torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    steps = blocks.abs().amax(1) / (2 ** (BITS[wire] - 1) - 1) * (1 + 2**-7)
    return steps.repeat_interleave(BLOCK)[: len(values)]


def test_pip_has_built_the_kernels():
    assert has_kernels()
    assert isinstance(codec_for("int8", torch.device("cpu"), 0), Compiled)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_a_value_moves_by_less_than_a_step_at_any_length_and_scale(codec, scale):
    for length in LENGTHS:
        values = normal(length) * scale
        assert encoded(codec, values)[1] == room(codec.wire, length)
        assert ((through(codec, values) - values).abs() <= widest_error(codec.wire, values)).all()


def test_the_errors_have_a_mean_of_zero_even_for_values_far_below_a_step(codec):
    block = normal(BLOCK) * torch.logspace(-3, 0, BLOCK)
    means = through(codec, block.repeat(20_000)).view(-1, BLOCK).double().mean(0)
    deviation = widest_error(codec.wire, block) / 2 / 20_000**0.5
    assert ((means - block).abs() < 4.5 * deviation).all()


def test_each_call_rounds_anew_with_random_numbers_of_its_own(codec):
    values, before = normal(1000), (torch.get_rng_state(), random.getstate())
    assert not torch.equal(through(codec, values), through(codec, values))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_zeros_infinities_and_nan_stay_and_spare_their_neighbours(codec):
    values = normal(5 * BLOCK)
    values[::3] = values[:BLOCK] = 0
    finite = values.clone()
    odd = [130, 131, 300, 400]
    values[odd], finite[odd] = torch.tensor([INF, -INF, NAN, NAN]), 0
    values.view(torch.int32)[400] = -1  # A NaN with every bit set.
    found = through(codec, values)
    torch.testing.assert_close(found[odd], values[odd], equal_nan=True)
    found[odd] = 0
    assert not found[finite == 0].any()
    assert ((found - finite).abs() <= 1.2 * widest_error(codec.wire, finite)).all()


def test_numbers_too_small_for_a_step_stay_finite(codec):
    assert through(codec, normal(300) * 1e-42).abs().max() < 2e-38


def test_decoding_can_add(codec):
    (data, _), total = encoded(codec, normal(300)), normal(300, seed=1)
    codec.decode(data, total, add=True)
    assert torch.equal(total, normal(300, seed=1) + decoded(codec, data, 300))


@pytest.mark.parametrize("wire", BITS)
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_unlike_devices_decode_the_same_bits(wire, device):
    values = normal(1000) * torch.logspace(-40, 30, 1000, dtype=torch.float64).float()
    values[[3, 500, 999]] = torch.tensor([INF, NAN, -INF])
    compiled, operators = Compiled(wire, 0), in_operators(wire, device, 0)
    for data, _ in (encoded(compiled, values), encoded(operators, values.to(device))):
        ours, theirs = (
            decoded(compiled, data.cpu(), 1000),
            decoded(operators, data.to(device), 1000),
        )
        torch.testing.assert_close(ours, theirs.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(40))
def test_lossless_keeps_every_bit(seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def run(length):
        any_bits = torch.randint(-(2**31), 2**31, (length,), generator=generator).int()
        usual = torch.randn(length, generator=generator)
        odd = torch.tensor([0.0, -0.0, INF, -INF, NAN, 1e-44, 1e-20, 3e38])[any_bits % 8]
        spread = usual * (usual * chance.randrange(12)).exp()
        mixed = torch.where(any_bits % 16 == 0, odd.flip(0), usual)
        kinds = any_bits.view(torch.float32), usual.bfloat16().float(), usual * 0, usual.abs() * 0
        return chance.choice([*kinds, usual, odd, spread, mixed])

    values = torch.cat([run(chance.randrange(600)) for _ in range(12)])
    found = through(Compiled("lossless", 0), values)
    assert torch.equal(found.view(torch.int32), values.view(torch.int32))


def test_lossless_saves_an_eighth_and_more_where_bits_are_zero():
    def share(values):
        return encoded(Compiled("lossless", 0), values)[1] / values.nbytes

    values = normal(100_000)
    assert share(values) == pytest.approx(0.879, abs=0.002)
    assert share(values.bfloat16().float()) == pytest.approx(0.379, abs=0.002)
    assert share(torch.zeros(100_000)) < 0.002


def test_a_format_is_used_only_where_it_makes_the_values_smaller():
    types = torch.bfloat16, torch.float32, torch.float64
    coded = {
        wire: [is_coded(wire, dtype) for dtype in types] for wire in ("lossless", "bf16", "int8")
    }
    assert coded == {
        "lossless": [False, True, False],
        "bf16": [False, True, True],
        "int8": [True, True, True],
    }
