"""`max_points_per_centroid`. A callable `init` is handed the rows that are trained on, and so shows the sample."""

from contextlib import nullcontext

import kmeans_oracles as oracles
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
from kmeans_fits import assert_same_bits, assert_same_fit, chunks_of, whole_numbers
from real_ranks import results
from sklearn import cluster

from kernelproof import KMeans
from kernelproof.kmeans.inputs.files import FileSource

X = np.column_stack([np.arange(600), whole_numbers(600, 3, 4)])  # the first feature is the row's number
WEIGHTS = np.arange(600) % 4
OPTIONS = {"n_clusters": 4, "max_points_per_centroid": 25, "max_iter": 5, "random_state": 0}


def fit_and_sample(x, weights=None, **options):
    """Each problem's row numbers."""
    seen = []
    model = KMeans(**OPTIONS | options, init=lambda rows, k, random_state: seen.append(rows) or rows[:k])
    return model.fit(x, sample_weight=weights), [oracles.on_host(rows)[:, 0].long().numpy() for rows in seen]


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("chunk", [None, 70], ids=["whole", "chunks"])
def test_the_sample_is_fitted_and_all_rows_are_labelled(device, weights, chunk):
    with chunks_of(chunk) if chunk else nullcontext():
        model, (rows,) = fit_and_sample(torch.tensor(X, device=device), weights, device=device)
    assert len(rows) == 100 and (np.diff(rows) > 0).all() and (weights is None or weights[rows].all())
    expected = cluster.KMeans(4, init=X[rows[:4]], n_init=1, max_iter=5)
    expected.fit(X[rows], sample_weight=None if weights is None else weights[rows])
    np.testing.assert_allclose(model.cluster_centers_.cpu(), expected.cluster_centers_, rtol=1e-12)
    assert (model.labels_.tolist(), model.n_iter_) == (expected.predict(X).tolist(), expected.n_iter_)
    assert model.inertia_ == pytest.approx(-expected.score(X, sample_weight=weights), rel=1e-12)


def test_every_row_is_as_likely_as_any_other():
    options = {"n_clusters": 1, "max_points_per_centroid": 8, "max_iter": 1, "tol": None, "device": "cpu"}
    rows = np.concatenate([fit_and_sample(X[:12], **options, random_state=seed)[1][0] for seed in range(90)])
    assert scipy.stats.chisquare(np.bincount(rows, minlength=12)).pvalue > 0.05


def test_a_seed_decides_the_sample_from_given_centres_too(device):
    def centres(seed, weights=None):
        model = KMeans(**OPTIONS | {"random_state": seed}, init=X[:4], device=device)
        return model.fit(X, sample_weight=weights).cluster_centers_.tolist()

    assert centres(1) == centres(1) == centres(1, 0.3) != centres(2)
    assert centres(np.random.RandomState(1)) == centres(np.random.RandomState(1))
    assert centres(None) != centres(None)


def test_data_no_larger_than_the_sample_is_fitted_as_without_one(device):
    plain = KMeans(**OPTIONS | {"max_points_per_centroid": None}, device=device)
    assert_same_bits(KMeans(**OPTIONS, device=device).fit(X[:100]), plain.fit(X[:100]))


def test_each_problem_draws_among_its_own_rows_with_weight(device):
    weights = np.stack([np.ones(600), np.arange(600) >= 570, WEIGHTS])
    model, rows = fit_and_sample(np.stack([X] * 3), weights, device=device)
    assert len(set(rows[0])) == 100 and rows[1][:30].tolist() == list(range(570, 600)) and WEIGHTS[rows[2]].all()
    expected = KMeans(4, X[570:574], max_iter=5, tol=0, device="cpu").fit(X[570:])
    np.testing.assert_allclose(model.cluster_centers_[1], expected.cluster_centers_, rtol=1e-12)


def test_files_are_read_whole_only_for_their_labels(device, tmp_path, monkeypatch):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    np.save(paths[0], X[:250]), np.save(paths[1], X[250:])
    counts, pieces, take = [], FileSource.pieces, FileSource.take
    monkeypatch.setattr(FileSource, "take", lambda self, rows: counts.append(rows.numel()) or take(self, rows))
    monkeypatch.setattr(FileSource, "pieces", lambda self, span: counts.append(span) or pieces(self, span))
    expected = KMeans(**OPTIONS, device=device).fit(X)
    for same in (paths, scipy.sparse.csr_array(X)):
        assert_same_bits(KMeans(**OPTIONS, device=device).fit(same), expected)
    assert counts == [100, slice(0, 600)]


@pytest.mark.parametrize("sampled", [True, False])
def test_a_bad_row_is_named_by_its_place_in_the_whole(sampled):
    _, (rows,) = fit_and_sample(X, device="cpu")
    x, row = X.copy(), max(set(rows) if sampled else set(range(600)) - set(rows))
    x[row, 1] = np.nan
    model = KMeans(**OPTIONS, device="cpu")
    with pytest.raises(ValueError, match=f"NaN or infinity in row {row}$"):
        model.fit(x)
    assert not hasattr(model, "cluster_centers_")


def test_a_checkpoint_without_a_seed_meets_its_sample_again(tmp_path):
    options = OPTIONS | {"random_state": None, "device": "cpu", "checkpoint": tmp_path / "fit.npz"}
    assert_same_bits(KMeans(**options).fit(X), KMeans(**options).fit(X))
    with pytest.raises(ValueError, match="max_points_per_centroid was 25, and is now None"):
        KMeans(**options | {"max_points_per_centroid": None}).fit(X)


def test_shards_draw_the_sample_of_one_process():
    options = OPTIONS | {"device": "cpu"}

    def work(group, x, weights):
        own = [slice(0, 170), slice(0), slice(170, None)][group.rank()]
        model = KMeans(**options, process_group=group).fit(x[own], sample_weight=weights[own])
        with pytest.raises(ValueError, match="disagree on max_points_per_centroid"):
            KMeans(**options | {"max_points_per_centroid": group.rank() or None}, process_group=group).fit(x[own])
        return model

    models, expected = results(3, work, X, WEIGHTS), KMeans(**options).fit(X, sample_weight=WEIGHTS)
    for model in models:
        assert_same_fit(model, expected, bits=True, labels=np.concatenate([each.labels_ for each in models]))
