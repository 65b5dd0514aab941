"""Each error names its argument."""

import numpy as np
import pytest
import torch

import kernelproof
from kernelproof.tbe import TableBatchedEmbeddingBag

TABLES = [(9, 4), (5, 4)]


def make(**options):
    return TableBatchedEmbeddingBag(**{"tables": TABLES, "device": "cpu", **options})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tables": []}, ValueError, "tables is empty"),
        ({"tables": 3}, TypeError, "tables must be a list"),
        ({"tables": (9, 4)}, TypeError, r"tables\[0\] must be a list"),
        ({"tables": [(9, 4), (9, 4, 1)]}, ValueError, r"tables\[1\] must be a pair"),
        ({"tables": [(0, 4)]}, ValueError, r"tables\[0\]: rows"),
        ({"tables": [(2**31, 4)]}, ValueError, r"tables\[0\]: rows"),
        ({"tables": [(9.0, 4)]}, TypeError, r"tables\[0\]: rows"),
        ({"tables": [(9, 0)]}, ValueError, r"tables\[0\]: width"),
        ({"tables": [(9, 2049)]}, ValueError, r"tables\[0\]: width"),
        ({"tables": [(9, 4), (9, 8)], "pooling": "none"}, ValueError, "tables: .* equally wide"),
        ({"pooling": "max"}, ValueError, "pooling must be one of"),
        ({"optimizer": "lamb"}, ValueError, "optimizer must be one of"),
        ({"lr": -1}, ValueError, "lr must be at least 0"),
        ({"lr": torch.nan}, ValueError, "lr must be"),
        ({"lr": "0.1"}, TypeError, "lr must be a number"),
        ({"eps": torch.inf}, ValueError, "eps must be .* finite"),
        ({"eps": True}, TypeError, "eps must be a number"),
        ({"dtype": torch.float64}, ValueError, "dtype must be one of"),
        ({"output_dtype": "float32"}, ValueError, "output_dtype must be one of"),
        ({"stochastic_rounding": "no"}, TypeError, "stochastic_rounding must be True or False"),
        ({"bounds_check": "ignore"}, ValueError, "bounds_check must be one of"),
        ({"feature_table_map": []}, ValueError, "feature_table_map is empty"),
        ({"feature_table_map": [0, 2]}, ValueError, r"feature_table_map\[1\]"),
        ({"feature_table_map": [-1]}, ValueError, r"feature_table_map\[0\]"),
        ({"feature_table_map": {0: 1}}, TypeError, "feature_table_map must be a list"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay must be"),
        ({"weight_decay": 0.1, "optimizer": None}, ValueError, "weight_decay: with optimizer=None"),
        ({"weight_decay_mode": "l1"}, ValueError, "weight_decay_mode must be one of"),
        ({"betas": 0.9}, TypeError, "betas must be a pair"),
        ({"betas": (0.9, 1)}, ValueError, r"betas\[1\] must be .* below 1"),
        ({"run_threshold": 0}, ValueError, "run_threshold must be"),
        ({"run_threshold": 2**16 + 1}, ValueError, "run_threshold must be"),
        ({"sort_in_forward": 1}, TypeError, "sort_in_forward must be True or False"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
    ],
    ids=str,
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        make(**options)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("lr", 0.5, -1), ("bounds_check", "warn", None), ("run_threshold", 7, 0), ("sort_in_forward", False, "yes")],
)
def test_options_that_can_change_are_checked_again(name, good, bad):
    module = make()
    setattr(module, name, good)
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
        setattr(module, name, bad)
    assert getattr(module, name) == good


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (([1.0], [0, 1, 1]), TypeError, "indices must be int32 or int64"),
        ((torch.ones(1, dtype=torch.int16), [0, 1, 1]), TypeError, "indices must be int32 or int64"),
        (([True], [0, 1, 1]), TypeError, "indices must be int32 or int64"),
        (([[1]], [0, 1, 1]), ValueError, "indices must have one dimension"),
        ((1, [0, 1, 1]), ValueError, "indices must have one dimension"),
        ((["one"], [0, 1, 1]), TypeError, "indices must be an array of numbers"),
        ((torch.ones(1).long().to_sparse(), [0, 1, 1]), TypeError, "indices must be a dense tensor"),
        (([1], None), TypeError, "offsets must be an array of numbers"),
        (([1], [0.0, 1.0, 1.0]), TypeError, "offsets must be int32 or int64"),
        (([1], [0, 1]), ValueError, "offsets must have an entry for each bag of each of the 2 features"),
        (([], []), ValueError, "offsets must have an entry"),
        (([1], [0]), ValueError, "offsets has no bag"),
        (([1], [0, 1, 1], [1]), TypeError, "per_sample_weights must be floating-point"),
        (([1], [0, 1, 1], [1.0, 2.0]), ValueError, "per_sample_weights has 2 entries for 1 indices"),
        (([1], [0, 1, 1], [[1.0]]), ValueError, "per_sample_weights must have one dimension"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=f"^{message}"):
        make()(*inputs)


def test_weights_need_pooling():
    with pytest.raises(ValueError, match=r"^per_sample_weights needs pooling"):
        make(pooling=None)([1], [0, 1, 1], [1.0])


def test_a_step_too_large_to_count_in_32_bits_is_refused(monkeypatch):
    monkeypatch.setattr("kernelproof.tbe.batch.MAX_COUNT", 10)
    module = make(tables=[(9, 2), (5, 3)])
    with pytest.raises(ValueError, match=r"^indices: a step takes at most 10 lookups, not 11"):
        module([1] * 11, [0, 11, 11])
    with pytest.raises(ValueError, match=r"^offsets: .* at most 2 bags per feature, not 3"):
        module([1], [0] + [1] * 6)
    before = module.tables()[0].clone()
    with pytest.raises(ValueError, match="at most 10 lookups, not 12"):
        sum(module([1] * 6, [0, 6, 6]).sum() for _ in range(2)).backward()
    assert torch.equal(module.tables()[0], before)


def test_options_may_come_from_numpy():
    module = make(
        tables=np.array(TABLES), feature_table_map=torch.tensor([1, 1, 0]), lr=np.float32(0.5), seed=np.int64(3)
    )
    assert module([1], [0, 1, 1, 1]).shape == (1, 12)
    assert "2 tables, 3 features, 14 rows, pooling='sum', optimizer='rowwise_adagrad', lr=0.5" in repr(module)


def test_the_package_exports_the_module():
    assert kernelproof.TableBatchedEmbeddingBag is TableBatchedEmbeddingBag
