"""What the linear compression notebooks rest on: the inputs, the float64 check, the counts and Amdahl's law."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.flop_counter import FlopCounterMode

from kernelproof.lab import Run
from kernelproof.lab.claims.register import load_register
from kernelproof.lab.style import BASELINE, OURS
from kernelproof.studies.tlx import amdahl, contenders, costs, forms, ladder, memory, other_work
from kernelproof.studies.tlx.contenders import DECOMPOSED, ENTRIES, FUSED, IN_PLACE, OURS_TRITON, Entry
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.oracle import ALLOWED, Oracle
from kernelproof.studies.tlx.ranking import Ranker, Size, check_scores
from kernelproof.studies.tlx.workloads import META, SMALL, generate

CPU = torch.device("cpu")
LONG = replace(META, batch=5, m=40, n=32, per_user=2)  # Meta's K, in which one term is hardest to notice


def test_padding_adds_only_zeros_and_shuffling_only_reorders():
    plain, padded = (generate(LONG, CPU, padded=padded) for padded in (False, True))
    assert (padded.user.shape, padded.cand.shape) == ((3, 1184, 32), (5, 872, 32))
    assert (LONG.padded().k_user, LONG.padded().k_cand, META.users) == (1184, 872, 15)
    torch.testing.assert_close(Oracle(padded).exact, Oracle(plain).exact)
    ordered, shuffled = (generate(SMALL, CPU, shuffled=shuffled).cand_to_user.tolist() for shuffled in (False, True))
    assert ordered == sorted(shuffled) != shuffled


def test_the_oracle_is_the_definition_across_its_blocks():
    inputs = generate(replace(SMALL, batch=300, per_user=2), CPU, dtype=torch.float32, shuffled=True)
    weights, oracle = torch.cat(inputs[:2], dim=1).double(), Oracle(inputs)
    for exact, cand, index in zip(oracle.exact, inputs.cand, inputs.cand_to_user, strict=True):
        torch.testing.assert_close(exact, weights @ torch.cat([inputs.user[index], cand]).double())
    out = oracle.exact.float()
    out[-1, -1, -1] = math.nan
    assert oracle.error(out) == math.inf


@pytest.mark.parametrize("dtype", ALLOWED)
def test_the_check_passes_rounding_and_fails_mistakes(dtype):
    inputs = generate(LONG, CPU, dtype=dtype)
    oracle = Oracle(inputs)
    for form in forms.baseline, forms.copying_baseline, forms.decomposed, forms.in_place:
        assert 0 < oracle.check("right", form(inputs.padded())) < oracle.allowed
    mistakes = [
        forms.decomposed(inputs._replace(w_cand=inputs.w_cand[:, :-1], cand=inputs.cand[:, :-1])),
        forms.decomposed(inputs._replace(w_user=inputs.w_user[:, :-1], user=inputs.user[:, :-1])),
        forms.decomposed(inputs._replace(cand_to_user=torch.tensor([0, 0, 1, 1, 1]))),
        lambda: forms.decomposed(inputs)()[:-1],
        oracle.exact.clone,
    ]
    for mistake in mistakes:
        with pytest.raises(AssertionError, match="wrong is off by"):
            oracle.check("wrong", mistake)


def test_a_kernel_that_writes_nothing_cannot_pass_on_the_previous_answer():
    inputs = generate(SMALL, CPU)
    oracle, reused = Oracle(inputs), forms.decomposed(inputs)()
    oracle.check("first", lambda: reused)
    with pytest.raises(AssertionError, match="inf"):
        oracle.check("second", lambda: reused)


def test_a_wrong_peer_is_left_out_and_a_wrong_one_of_ours_stops_the_notebook(project, monkeypatch):
    wrong = Entry(lambda inputs: forms.decomposed(inputs._replace(cand_to_user=inputs.cand_to_user.flip(0))))
    monkeypatch.setitem(ENTRIES, IN_PLACE, wrong)
    monkeypatch.setitem(ENTRIES, OURS, wrong)
    lineup = Lineup(Run("40_lce_ladder", device="cpu"))
    assert list(lineup.enter(SMALL, lineup.generate(SMALL), [BASELINE, IN_PLACE])) == [BASELINE]
    assert "is off by" in lineup.reason(SMALL, IN_PLACE)
    with pytest.raises(AssertionError, match=OURS):
        lineup.enter(SMALL, lineup.generate(SMALL), [OURS])


@pytest.mark.parametrize(
    ("sizes", "message"), [([4, 4], "lce_shape: expected the 6"), (7, "lce_shape"), ([4, 4, 0, 4, 4, 4], "n must be")]
)
def test_a_bad_shape_is_named(project, sizes, message):
    with pytest.raises(ValueError, match=message):
        Lineup(Run("40_lce_ladder", device="cpu"), sizes)


def test_both_triton_kernels_enter_and_pass(kernel_device):
    shape = replace(SMALL, batch=3, per_user=2)
    inputs = generate(shape, kernel_device, padded=True)
    rebuilt = contenders.rebuilt(FUSED, inputs)
    for form in ENTRIES[OURS_TRITON].form, rebuilt.form(rebuilt.settings[0]):
        Oracle(inputs).check("kernel", form(inputs))


def test_a_sweep_compiles_three_times(monkeypatch):
    """In general, for one user, and for one candidate. More would cost the notebook seconds each."""
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    torch.compiler.reset()
    for batch, per_user in (64, 7), (1, 7), (2, 7), (4, 7), (32, 7), (64, 1), (64, 63):
        inputs = generate(replace(SMALL, batch=batch, per_user=per_user), CPU, dtype=torch.float32)
        Oracle(inputs).check("compiled", forms.compiled(inputs))
    assert counter.frame_count == 3


@pytest.mark.parametrize("name", [BASELINE, DECOMPOSED])
def test_operations_are_those_that_torch_counts(name):
    call = ENTRIES[name].form(generate(SMALL, CPU, dtype=torch.float32))
    with FlopCounterMode(display=False) as counted:
        call()
    assert sum(kernel.operations for kernel in costs.kernels(SMALL, torch.float32)[name]) == counted.get_total_flops()


def test_costs_at_metas_shape():
    table = costs.predict(META, torch.float16, costs.Roof(2e12, 1e15)).set_index("contender")
    assert tuple(table.loc[BASELINE]) == pytest.approx((1.31e9, 460e9, 0.655), rel=0.01)  # the post's counts
    assert set(table["operations"].drop(BASELINE)) == {META.operations}
    assert memory.allowance(META, torch.float16) == 4 * 15 * 512 * 256 + 2 * 512 * (1216 + 896)


def test_the_published_steps_make_up_the_published_total(project):
    claims = load_register(project.claims).claims
    for key in ladder.CLAIMS:
        before, after = claims[key].published_ms
        assert claims[key].published == pytest.approx(before / after, abs=1e-3)
    assert math.prod(claims[key].published for key in ladder.STEPS) == pytest.approx(
        claims[ladder.TOTAL].published, 1e-3
    )


def test_scores_agree_whether_padded_or_not_and_a_wrong_user_shows():
    model = Ranker(SMALL, Size("tiny", bag=2, hidden=16, rows=50), generate(SMALL, CPU, dtype=torch.float32), seed=0)
    expected = model.request(forms.baseline, padded=False)
    assert model.embed(padded=True).cand.shape == (64, 56, 32)
    assert check_scores("padded", model.request(forms.in_place, padded=True), expected) < 1e-4
    mixed_up = model.request(lambda inputs: forms.in_place(inputs._replace(user=inputs.user.flip(0))), padded=False)
    for wrong in mixed_up, expected.index_fill(0, torch.tensor([3]), math.nan):
        with pytest.raises(AssertionError, match="scores are off"):
            check_scores("wrong", wrong, expected)


def test_a_wrong_gradient_is_not_timed():
    inputs, grad = generate(SMALL, CPU, dtype=torch.float32), torch.ones(SMALL.batch, SMALL.m, SMALL.n)
    exact = other_work.exact_gradients(inputs, grad)
    assert len(other_work.checked_gradients("right", forms.in_place, inputs, grad, exact)()) == 4

    def only_the_gradient_is_wrong(given):
        return forms.in_place(given._replace(cand=1.001 * given.cand - 0.001 * given.cand.detach()))

    with pytest.raises(AssertionError, match=r"gradient of cand is off by 0\.001"):
        other_work.checked_gradients("wrong", only_the_gradient_is_wrong, inputs, grad, exact)


def test_too_few_scores_to_have_a_spread_are_still_compared():
    model = Ranker(SMALL, Size("tiny", bag=2, hidden=64, rows=50), generate(SMALL, CPU, dtype=torch.float32), seed=0)
    scores = model.request(forms.baseline, padded=False)
    assert 0.5 < scores.std() < 2
    assert check_scores("near", scores[:1] + 0.01, scores[:1]) == pytest.approx(0.01, rel=1e-3)
    with pytest.raises(AssertionError, match="scores are off"):
        check_scores("wrong", scores[:1] + 0.1, scores[:1])


@pytest.mark.parametrize(
    ("share", "speedup", "left"), [(0.4, 4, 70), (0, 4, 100), (1, 4, 25), (0.4, math.inf, 60), (0.5, 0.5, 150)]
)
def test_amdahls_law(share, speedup, left):
    assert amdahl.time_after(100, share, speedup) == pytest.approx(left)
    assert amdahl.gain(share, speedup) == pytest.approx(100 / left)
    assert f"leaves {left} ms" in amdahl.describe(100, share, speedup)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("share", value) for value in (40, -0.1, math.nan, "40%", True)),
        *(("speedup", value) for value in (0, -4, math.nan, None)),
        *(("request_ms", value) for value in (0, math.inf)),
    ],
)
def test_bad_numbers_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        amdahl.describe(**{"request_ms": 100, "share": 0.4, "speedup": 4, name: value})
