"""Indices and offsets that are out of range."""

import warnings

import pytest
import torch
from tbe_oracles import Bags, assert_same, bags_of, check_step, random_bags, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:TableBatchedEmbeddingBag has skipped")

POOLINGS = ["sum", "mean", "none"]
FALLING = [  # offsets into four indices; each bag's sum of rows 1, 2, 3 and 4; the count of errors
    ([0, 3, 1, 4], [6, 0, 9], 1),
    ([0, 1, 9, 4], [1, 0, 0], 2),
    ([-1, 1, 2, 4], [0, 2, 7], 1),
    ([0, 1, 2, 5], [1, 2, 0], 1),
    ([0, 2**32 + 1, 2, 4], [0, 0, 7], 2),
    ([-(2**63), 2**63 - 1, 2, 4], [0, 0, 7], 2),
]


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("index", [5, -1, 2**32, -(2**63)])
def test_raise_names_the_first_bad_index(make, pooling, index):
    module = make(pooling=pooling, feature_table_map=[0, 0, 1])
    before = snapshot(module)
    message = rf"^indices\[4\] is {index}, outside the 5 rows of table 1 \(feature 2, bag 1\)$"
    with pytest.raises(IndexError, match=message):
        module(*bags_of([8], [], [], [5, 6], [], [4, index, 77]))
    assert_same(snapshot(module), before)
    assert module(*bags_of([8], [8], [4])).isfinite().all()  # the error is not remembered
    assert module.bad_lookups == 0


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("offsets", [[1, 2, 4], [0, 2, 3], [4, 4, 4], *(case[0] for case in FALLING)], ids=str)
def test_raise_names_bad_offsets(counting, pooling, offsets):
    with pytest.raises(IndexError, match=r"^offsets\[\d\] .* in table 0 \(feature 0, bag \d\)$"):
        counting(pooling=pooling)(torch.arange(4), torch.tensor(offsets))


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_offsets_into_no_indices(counting, pooling):
    with pytest.raises(IndexError, match="no range of the 0 indices"), torch.no_grad():
        counting(pooling=pooling)([], [0, 1])


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", None])
def test_warn_reads_a_bad_index_as_a_row_of_zeros(pair, pooling, optimizer):
    module, oracle = pair(pooling=pooling, optimizer=optimizer, bounds_check="warn", run_threshold=2)
    weights = [0.5, 2.0, 3.0, -1.0, 1.0, 1.5, 4.0, 1.0, 0.25] if pooling == "sum" else None
    check_step(module, oracle, bags_of([8, 9, 1], [-1], [5, 2**32 + 1, 4], [2**63 - 1, 4], weights=weights))
    assert module.bad_lookups == 5


def test_a_mean_still_divides_by_the_bag_s_full_length(counting):
    assert counting(pooling="mean", bounds_check="warn")(*bags_of([3, 4, 1, -1])).tolist() == [[1.5] * 4]


def test_a_skipped_lookup_s_weight_is_not_used(counting):
    module = counting(bounds_check="warn")
    out = module(*bags_of([1, 4], weights=[1.0, torch.nan]))
    out.sum().backward()
    assert out.tolist() == [[2] * 4]
    assert module.tables()[0][:, 0].tolist() == pytest.approx([1, 1.9, 3, 4])


def test_a_wide_row_s_bad_lookup_counts_once(make):
    module = make([(3, 513)], optimizer=None, bounds_check="warn")
    module(*bags_of([3, 0, -1], weights=[1.0] * 3))
    assert module.bad_lookups == 2


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("forwards", [1, 2])
def test_warn_skips_lookups_outside_the_offsets(pair, pooling, forwards):
    module, oracle = pair(pooling=pooling, bounds_check="warn")
    weights = torch.arange(9.0) if pooling == "sum" else None
    bags = Bags(torch.tensor([3, 99, 1, 8, 7, 2, 2, 0, 4]), torch.tensor([2, 3, 4, 4, 6]), weights)
    check_step(module, oracle, *[bags] * forwards)
    assert module.bad_lookups == forwards * (2 + 1 + 3)


@pytest.mark.parametrize(("offsets", "sums", "errors"), FALLING, ids=str)
def test_an_invalid_bag_is_empty_and_its_batch_gives_no_gradient(counting, offsets, sums, errors):
    module, weights = counting(bounds_check="warn"), torch.ones(4, requires_grad=True)
    out = module(torch.arange(4), torch.tensor(offsets), weights)
    out.sum().backward()
    assert (out[:, 0].tolist(), int(module.bad_lookups)) == (sums, errors)
    assert module.tables()[0][:, 0].tolist() == [1, 2, 3, 4]
    assert module.optimizer_state()[0]["sum"].tolist() == weights.grad.tolist() == [0] * 4


@pytest.mark.parametrize("offsets", [case[0] for case in FALLING], ids=str)
def test_without_pooling_impossible_bags_give_a_lookup_its_own_row_or_zeros(counting, offsets):
    module = counting(bounds_check="warn", pooling="none", optimizer=None)
    out = module(torch.arange(4), torch.tensor(offsets))
    out.sum().backward()
    assert all(row in ([0] * 4, [number] * 4) for number, row in enumerate(out.tolist(), 1))
    assert module.bad_lookups > 0
    assert not next(module.parameters()).grad.to_dense().any()


def test_an_impossible_batch_does_not_spoil_another_of_its_step(counting):
    module = counting(bounds_check="warn")
    (module([0, 1, 2, 3], [0, 3, 1, 4]).sum() + module(*bags_of([1])).sum()).backward()
    assert module.tables()[0][:, 0].tolist() == pytest.approx([1, 1.9, 3, 4])


def test_warn_warns_once_and_counts_until_it_is_reset(counting, device):
    module = counting(bounds_check="warn")
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "TableBatchedEmbeddingBag has skipped")
        assert module(*bags_of([1])).any()
        assert not caught
        assert not any(module(*bags_of([4])).any() for _ in range(3))  # on a GPU, the warning comes a call late
    assert [warning.category for warning in caught] == [RuntimeWarning]
    assert (module.bad_lookups.item(), module.bad_lookups.device) == (3, device)
    module.bad_lookups.zero_()
    module(*bags_of([4, 4]))
    module.bounds_check = "raise"
    with pytest.raises(IndexError):
        module(*bags_of([4]))
    assert module.bad_lookups == 2


def test_bad_input_is_not_corrected_in_place(make, device):
    bags = random_bags([20, 20], 3, 2, weighted=True, skew=1).to(device)
    bags.offsets[-1] += 5
    before, module = [part.clone() for part in bags], make(bounds_check="warn")
    module(*bags).sum().backward()
    assert module.bad_lookups > 1
    assert_same(list(bags), before)


def test_a_batch_of_no_bags_must_still_start_at_zero(counting):
    with pytest.raises(IndexError, match=r"offsets\[0\] must be 0, not 7"):
        counting()([], [7])
