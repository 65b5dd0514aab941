"""The options that are scikit-learn's, beyond what its own tests ask of them."""

import re
from contextlib import nullcontext

import kmeans_oracles as oracles
import numpy as np
import pytest
import scipy.sparse
import torch
from kmeans_fits import assert_same_bits, assert_same_fit, chunks_of
from kmeans_oracles import blobs
from sklearn import cluster

from kernelproof import KMeans
from kernelproof.kmeans.chunked.checkpoint import Checkpoint

X = blobs(300, 4, 5, spread=3)


def some_rows(x, k, random_state):
    return x[random_state.choice(x.shape[0], k, replace=False)]


@pytest.mark.parametrize("seed", [lambda: 3, lambda: np.random.RandomState(3)], ids=["integer", "RandomState"])
def test_a_function_draws_what_it_would_for_scikit_learn(device, seed):
    options = {"n_clusters": 9, "init": some_rows, "n_init": "auto", "max_iter": 2}
    expected = cluster.KMeans(**options, random_state=seed()).fit(X)
    for x in (X, X.tolist(), scipy.sparse.coo_array(X)):
        assert_same_fit(KMeans(**options, random_state=seed(), device=device).fit(x), expected, bits=False)


def test_a_function_gets_each_problem_as_the_caller_s_kind_of_array(device):
    x, seen = torch.tensor(X, device=device).view(3, 100, 4), []
    model = KMeans(2, lambda rows, k, random_state: seen.append(rows) or rows[:k], device=device).fit(x)
    assert torch.stack(seen).equal(x)
    assert_same_bits(model, KMeans(2, x[:, :2], device=device).fit(x))


def spoiling(x, k, random_state):
    x *= 2
    return x[:k]


@pytest.mark.parametrize("kind", [np.array, torch.tensor, scipy.sparse.csr_array])
def test_a_function_cannot_change_the_caller_s_rows(kind):
    x, expected = kind(X), KMeans(3, 2 * X[:3], device="cpu").fit(X)
    assert KMeans(3, spoiling, device="cpu").fit(x).cluster_centers_.tolist() == expected.cluster_centers_.tolist()
    assert (x != kind(X)).sum() == 0
    KMeans(3, spoiling, copy_x=False, device="cpu").fit(x)
    assert (x != kind(2 * X)).sum() == 0


def test_a_function_cannot_change_a_mapped_file(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    with pytest.raises(ValueError, match="read-only"):
        KMeans(3, spoiling, device="cpu").fit(x := np.load(path, mmap_mode="r+"))
    assert x.flags.writeable and np.array_equal(np.load(path), X)


def test_a_function_s_later_draws_come_from_the_checkpoint(tmp_path, monkeypatch):
    versions, write = [], Checkpoint._write
    monkeypatch.setattr(Checkpoint, "_write", lambda *given: write(*given) or versions.append(path.read_bytes()))
    options = {"n_clusters": 9, "init": some_rows, "n_init": 4, "max_iter": 1, "device": "cpu"}
    expected, last = KMeans(**options, checkpoint=(path := tmp_path / "fit.npz")).fit(X), np.load(path)["centres"]
    path.write_bytes(versions[0])
    assert_same_bits(KMeans(**options, checkpoint=path).fit(X), expected)
    assert np.array_equal(np.load(path)["centres"], last)


@pytest.mark.parametrize("rows", [None, 120], ids=["whole", "chunks"])
def test_verbose_prints_each_iteration_s_inertia_and_changes_nothing(device, capsys, rows):
    def fit(**options):
        return KMeans(6, X[:6], tol=0, device=device, **options).fit(X, sample_weight=2)

    with chunks_of(rows) if rows else nullcontext():
        quiet = fit()
        assert capsys.readouterr().out == ""
        assert_same_bits(fit(verbose=1), quiet)
    printed = capsys.readouterr().out
    inertias = list(map(float, re.findall(r"inertia (.*)\.\n", printed)))
    expected = [2 * oracles.inertia(X, fit(max_iter=count).cluster_centers_) for count in (1, 2, 3)]
    assert inertias[:3] == pytest.approx(expected, rel=1e-12) and len(inertias) == quiet.n_iter_
    assert printed.endswith(f"Converged at iteration {quiet.n_iter_ - 1}: strict convergence.\n")


@pytest.mark.parametrize(
    "options", [{"init": X[:2], "n_init": 3}, {"n_clusters": 1, "algorithm": "elkan"}], ids=["n_init", "elkan"]
)
def test_a_warning_points_at_the_call(options):
    with pytest.warns(RuntimeWarning) as caught:
        KMeans(**{"n_clusters": 2, "device": "cpu"} | options).fit(X)
    assert [found.filename for found in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"algorithm": "auto"}, ValueError, "algorithm must be one of 'lloyd', 'elkan'"),
        ({"copy_x": 1}, TypeError, "copy_x must be True or False"),
        ({"prune": None}, TypeError, "prune must be True or False"),
        ({"verbose": -1}, ValueError, "verbose must be at least 0"),
        ({"max_points_per_centroid": 0}, ValueError, "max_points_per_centroid must be at least 1"),
        ({"max_points_per_centroid": 2.5}, TypeError, "max_points_per_centroid must be an integer"),
        ({"init": lambda x, k, random_state: None}, TypeError, "init must be an array of numbers, not None"),
        ({"init": lambda x, k, random_state: x[:k] * np.nan}, ValueError, "init, as torch.float64, has NaN"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        KMeans(2, device="cpu", **options).fit(X)
