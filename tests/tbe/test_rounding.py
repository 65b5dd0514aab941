"""Stochastic rounding. With SGD at a rate of 1, the value to be rounded is exactly the row minus its gradient."""

import pytest
import torch
from tbe_oracles import assert_same

ROWS, WIDTH = 64, 128
DTYPES = [torch.float16, torch.bfloat16]


@pytest.fixture
def rounder(make, device):
    """A function that stores fp32 values of any shape that broadcasts to [ROWS, WIDTH] in two tables."""

    def rounder(dtype, **options):
        module = make([(ROWS, WIDTH)] * 2, pooling="none", optimizer="sgd", lr=1, dtype=dtype, **options)

        def rounded(values, start=0):
            for table in module.tables():
                table[:] = start
            grad = -torch.as_tensor(values, device=device).expand(2, ROWS, WIDTH).flatten(0, 1)
            module(torch.arange(ROWS).repeat(2), [0, ROWS, 2 * ROWS]).backward(grad)
            return torch.stack(module.tables()).cpu().double()

        return rounded

    return rounder


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_go_to_a_neighbour_and_are_right_on_average(rounder, dtype):
    eps, tiny = torch.finfo(dtype).eps, 2.0**-24
    cases = [(1, eps, 0.25), (-3, -2 * eps, 0.875), (2 - eps, eps, 0.5), (256, 256 * eps, 1 / 32)]
    if dtype == torch.float16:  # subnormals
        cases += [(0, tiny, 0.25), (0, -tiny, 0.75), (-5 * tiny, -tiny, 0.125), (1023 * tiny, tiny, 0.5)]
    near, spacing, chance = torch.tensor(cases).repeat(WIDTH // len(cases), 1).T
    moves = ((rounder(dtype)(near + spacing * chance) - near) / spacing).view(-1, len(cases))
    assert moves.unique().tolist() == [0, 1]
    chance = chance[: len(cases)]
    assert ((moves.mean(0) - chance).abs() < 4.5 * (chance * (1 - chance) / len(moves)).sqrt()).all()


@pytest.mark.filterwarnings("ignore:invalid value encountered")  # the interpreter's NumPy
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_values_nan_and_infinity_are_kept(rounder, dtype):
    kind = torch.finfo(dtype)
    values = torch.tensor([0, 1, 1 + kind.eps, kind.max, kind.smallest_normal, 3 * 2.0**-24, torch.inf, torch.nan])
    values = torch.cat([values, -values]).repeat(WIDTH // 16)
    assert_same(rounder(dtype)(0.0, start=values), values.double().expand(2, ROWS, WIDTH))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_noise_repeats_for_a_seed_and_is_otherwise_independent(rounder, dtype):
    halfway, rounded = 1 + torch.finfo(dtype).eps / 2, rounder(dtype, seed=7)
    ups, next_step = rounded(halfway) > 1, rounded(halfway) > 1
    assert torch.equal(rounder(dtype, seed=7)(halfway) > 1, ups)
    others = {
        "step": next_step,
        "seed": rounder(dtype, seed=8)(halfway) > 1,
        "high bits of the seed": rounder(dtype, seed=7 + 2**40)(halfway) > 1,
        "table": ups.flip(0),
        **{f"row + {shift}": ups.roll(shift, 1) for shift in (1, 2, 16)},
        **{f"column + {shift}": ups.roll(shift, 2) for shift in (1, 2, 3, 4, 5, 8, 13, 21, 32, 34, 55)},
    }
    agreement = {name: (other == ups).double().mean().item() for name, other in others.items()}
    assert agreement == pytest.approx(dict.fromkeys(others, 0.5), abs=0.03)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_switched_off_it_rounds_to_the_nearest(rounder, path, dtype):
    if path == "host" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter does not round to the nearest bf16")
    values = torch.linspace(-3, 3, WIDTH)
    assert_same(rounder(dtype, stochastic_rounding=False)(values), values.to(dtype).double().expand(2, ROWS, WIDTH))
