import pickle
import random
from contextlib import nullcontext

import kmeans_oracles as oracles
import numpy as np
import pytest
import sklearn.cluster
import torch
from kmeans_fits import chunks_of, few_rows
from kmeans_oracles import blobs, gaussian
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from kernelproof import KMeans
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.points import Points

X = blobs(400, 16, 4, spread=8)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("max_iter", "tol"), [(1, 0), (3, 0), (300, 0), (300, 0.05), (300, 1)])
def test_same_trajectory_as_scikit_learn(device, max_iter, tol, weighted):
    weights = np.random.default_rng(1).random(len(X)) if weighted else None
    options = {"n_clusters": 7, "init": X[:7], "max_iter": max_iter, "tol": tol}
    ours = KMeans(**options, device=device).fit(X, sample_weight=weights)
    theirs = sklearn.cluster.KMeans(**options, n_init=1).fit(X, sample_weight=weights)
    assert (ours.labels_.tolist(), ours.n_iter_) == (theirs.labels_.tolist(), theirs.n_iter_)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-11)
    np.testing.assert_allclose(ours.transform(X + 1), theirs.transform(X + 1))
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)
    assert ours.score(X + 1, sample_weight=weights) == pytest.approx(theirs.score(X + 1, sample_weight=weights))


def test_no_tolerance_runs_every_iteration(device):
    assert KMeans(2, max_iter=9, tol=None, device=device).fit([[0.0], [1.0]]).n_iter_ == 9


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_a_variance_outside_float64_does_not_end_the_fit(device, scale):
    plain = KMeans(7, init=X[:7], tol=0, device=device).fit(X)
    assert KMeans(7, init=X[:7] * scale, device=device).fit(X * scale).labels_.tolist() == plain.labels_.tolist()


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
@pytest.mark.parametrize("options", [{}, {"init": "random", "n_init": 2}], ids=str)
def test_runs_are_not_chosen_by_squares_outside_float64(device, scale, options):
    with pytest.raises(ValueError, match="float64 cannot hold the square of that: scale x"):
        KMeans(7, random_state=0, device=device, **options).fit(X * scale)


def test_close_initial_centres_among_ordinary_rows_are_no_fault(device):
    x = np.append(np.arange(30) * 1e-200, 1)[:, None]
    assert KMeans(2, "random", 3, random_state=0, device=device).fit(x).inertia_ == 0


@pytest.mark.parametrize("cosine", [False, True])
def test_mean_variance(device, cosine):
    x = (gaussian(2, 300, 16) + torch.tensor([1, 1000])[:, None, None]).to(device)
    found = stats.mean_variance(Points(x, None, stats.inverse_norms(x) if cosine else None))
    expected = (oracles.unit(x) if cosine else oracles.on_host(x)).var(1, correction=0).mean(1)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.uint8], ids=str)
def test_results_belong_to_the_final_centres(device, dtype):
    x = gaussian(500, 16).mul(20).add(100).to(device, dtype)
    before = x.clone()
    model = KMeans(9, max_iter=3, random_state=0, device=device)
    labels = model.fit_predict(x)
    assert model.cluster_centers_.dtype == (torch.float32 if dtype.is_floating_point else torch.float64)
    assert labels.tolist() == model.predict(x).tolist() == oracles.nearest(x, model.cluster_centers_)
    assert model.inertia_ == pytest.approx(oracles.inertia(x, model.cluster_centers_), rel=1e-12)
    assert torch.equal(x, before)


def test_whole_weights_act_as_repeated_rows(device):
    counts = np.random.default_rng(0).integers(4, size=len(X))
    model = KMeans(5, init=X[:5], tol=0, device=device)
    repeated = clone(model).fit(X.repeat(counts, 0))
    np.testing.assert_allclose(model.fit(X, sample_weight=counts).cluster_centers_, repeated.cluster_centers_)


def test_an_empty_cluster_is_relocated(device):
    model = KMeans(3, init=[[0], [10], [1000]], device=device).fit([[0.0], [1], [10], [11], [30]])
    assert model.cluster_centers_.tolist() == [[0.5], [10.5], [30]]


@pytest.mark.parametrize("init", ["k-means++", "random", X[:8]], ids=["k-means++", "random", "given"])
@pytest.mark.parametrize("rows", [None, 7], ids=["whole", "chunks"])
def test_too_few_different_rows_get_scikit_learn_s_warning(device, init, rows):
    x = X[:3].repeat(8, 0)
    with pytest.warns(ConvergenceWarning) as theirs:
        sklearn.cluster.KMeans(8, random_state=0).fit(x)
    with pytest.warns(ConvergenceWarning) as ours, chunks_of(rows) if rows else nullcontext():
        KMeans(8, init, random_state=0, device=device).fit(x)
    assert [(str(found.message), found.filename) for found in ours] == [(str(theirs[0].message), __file__)]


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_every_label_of_every_problem_counts_towards_the_warning(device, monkeypatch):
    monkeypatch.setattr(stats, "LABELS_AT_ONCE", 10)
    x = np.zeros((2, 23, 1))
    x[0, -1] = 1
    model = KMeans(2, random_state=0, device=device)
    with pytest.raises(ConvergenceWarning, match=r"clusters \(1\) .* Problem 1 has the fewest"):
        model.fit(x)
    assert not hasattr(model, "labels_") and model.fit(x[0]).inertia_ == 0


@few_rows
def test_more_clusters_than_different_rows(device):
    model = KMeans(5, device=device).fit(X[:2].repeat(8, 0))
    assert (model.inertia_, len(set(model.labels_.tolist()))) == (pytest.approx(0), 2)
    assert np.isfinite(model.cluster_centers_).all()


@few_rows
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("different", [1, 3])
def test_repeated_rows_do_not_keep_a_fit_running(device, metric, dtype, different):
    x = X[:different].repeat(50, 0).astype(dtype)
    assert KMeans(5, tol=0, metric=metric, random_state=0, device=device).fit(x).n_iter_ <= 6


@pytest.mark.parametrize(("value", "weight"), [(1e306, None), (1e290, np.linspace(1e19, 1e20, 1000))])
def test_a_sum_beyond_float64_is_refused(device, value, weight):
    with pytest.raises(ValueError, match="overflows float64"):
        KMeans(1, max_iter=3, device=device).fit(np.full((1000, 1), float(value)), sample_weight=weight)


def test_a_batch_is_its_problems_fitted_apart(device):
    x = X.reshape(4, 100, 16) * np.array([1, 100, 0.01, 1])[:, None, None]
    batch = KMeans(5, init=x[:, :5], tol=0.3, device=device).fit(x)
    apart = [KMeans(5, init=rows[:5], tol=0.3, device=device).fit(rows) for rows in x]
    assert len(set(batch.n_iter_.tolist())) > 1
    for name in ("cluster_centers_", "labels_", "inertia_", "n_iter_"):
        np.testing.assert_allclose(getattr(batch, name), [getattr(model, name) for model in apart])
    np.testing.assert_allclose(batch.score(x), -batch.inertia_)
    np.testing.assert_allclose(batch.transform(x), oracles.distances(x, batch.cluster_centers_), atol=1e-12)
    with pytest.raises(ValueError, match="cluster_centers_ must be"):
        batch.predict(X)


@pytest.mark.parametrize(("n_init", "runs"), [(4, 4), ("auto", 10)])
def test_each_problem_keeps_its_own_best_run(device, n_init, runs):
    x, rng = X.reshape(8, 50, 16), np.random.default_rng(0)
    singles = [KMeans(6, "random", random_state=rng, device=device).fit(x) for _ in range(runs)]
    winners = np.argmin([single.inertia_ for single in singles], 0)
    assert len(set(winners)) > 1
    best = KMeans(6, "random", n_init, random_state=0, device=device).fit(x)
    for name in ("cluster_centers_", "labels_", "inertia_", "n_iter_"):
        np.testing.assert_array_equal(
            getattr(best, name), [getattr(singles[w], name)[b] for b, w in enumerate(winners)]
        )


@pytest.mark.parametrize("init", ["k-means++", "random", X[:4] * 50], ids=["k-means++", "random", "given"])
def test_cosine_is_k_means_on_the_sphere(device, init):
    x, directions = X * np.geomspace(1e-3, 1e3, len(X))[:, None], oracles.unit(X)
    model = KMeans(4, init, tol=0, random_state=0, device=device, metric="cosine").fit(x)
    centres = model.cluster_centers_
    assert model.labels_.tolist() == model.predict(X).tolist() == oracles.nearest(directions, centres)
    np.testing.assert_allclose(centres, oracles.unit(oracles.means(directions, model.labels_, centres)))
    np.testing.assert_allclose(model.transform(x), oracles.distances(directions, centres))
    assert model.inertia_ == pytest.approx(oracles.inertia(directions, centres))


@pytest.mark.parametrize(
    ("dtype", "gap", "scale"),
    [(torch.float32, 1e6, 1), (torch.float64, 1e13, 1), (torch.float64, 10, 2.0**600), (torch.float64, 10, 2.0**-600)],
)
def test_transform_is_accurate_far_from_the_origin(device, monkeypatch, dtype, gap, scale):
    monkeypatch.setattr(stats, "BLOCK_ELEMENTS", 500)
    x = gaussian(90, 16, dtype=dtype) + gap * (torch.arange(90, dtype=dtype)[:, None] % 3 + 1)
    model = KMeans(6, device=device)
    model.cluster_centers_ = x[:6] * scale
    expected = (oracles.distances(x, x[:6]) * scale).to(dtype)
    torch.testing.assert_close(model.transform(x * scale), expected, rtol=1e-12 if x.itemsize == 8 else 2e-7, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_clusters": 0}, ValueError, "n_clusters must be from 1"),
        ({"n_clusters": 2.0}, TypeError, "n_clusters must be an integer"),
        ({"n_clusters": 401}, ValueError, "n_clusters=401 is more than the rows"),
        ({"init": "kmeans"}, ValueError, "init must be"),
        ({"init": X[:3]}, ValueError, "init has 3 centres"),
        ({"init": X[:2, :5]}, ValueError, r"init must be \[K, 16\]"),
        ({"init": X[:2] * [[1], [1e40]]}, ValueError, "init, as torch.float32, has NaN or infinity in row 1"),
        ({"init": X[:2] * [[1], [0]], "metric": "cosine"}, ValueError, "init is zero in row 1"),
        ({"n_init": 0}, ValueError, "n_init must be at least 1"),
        ({"max_iter": True}, TypeError, "max_iter must be an integer"),
        ({"tol": -1}, ValueError, "tol must be finite"),
        ({"tol": np.nan}, ValueError, "tol must be finite"),
        ({"tol": "0"}, TypeError, "tol must be a number"),
        ({"random_state": -1}, ValueError, "random_state must be at least 0"),
        ({"metric": "l1"}, ValueError, "metric must be"),
        ({"exact": "no"}, TypeError, "exact must be True or False"),
        ({"device": "tpu"}, ValueError, "device: expected"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_fit_as_it_was(options, error, message):
    model = KMeans(2, max_iter=1, device="cpu").fit(X[:9, :3]).set_params(**options)
    before = dict(vars(model))
    with pytest.raises(error, match=message):
        model.fit(X.astype(np.float16))
    assert all(value is before[name] for name, value in vars(model).items())


def test_data_that_cannot_be_clustered(device):
    x = X.reshape(4, 100, 16).copy()
    with pytest.raises(ValueError, match="sample_weight is zero for every row of a problem"):
        KMeans(device=device).fit(x, sample_weight=np.arange(4)[:, None] * np.ones(100))
    with pytest.raises(ValueError, match=r"sample_weight must be \[100\] or \[4, 100\]"):
        KMeans(device=device).fit(x, sample_weight=np.ones(4))
    with pytest.raises(ValueError, match="no problems"):
        KMeans(device=device).fit(x[:0])
    x[2, 17] = 0
    with pytest.raises(ValueError, match="x is zero in row 17 of problem 2"):
        KMeans(device=device, metric="cosine").fit(x)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_global_random_state_is_neither_read_nor_changed(device, init):
    def state():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]
        return pickle.dumps((random.getstate(), np.random.get_state(), [bits.tolist() for bits in generators]))

    before = state()
    first, second = (KMeans(8, init, max_iter=1, device=device).fit(X) for _ in range(2))
    assert state() == before
    assert first.inertia_ != second.inertia_


def test_a_progress_bar_on_request(device, capsys):
    KMeans(3, max_iter=4, tol=None, device=device).fit(X)
    assert capsys.readouterr().err == ""
    KMeans(3, max_iter=4, tol=None, device=device, progress=True).fit(X)
    assert "4/4" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 1024])
@pytest.mark.parametrize(("prune", "most"), [(False, 32), (True, 44)])
def test_the_bytes_that_a_fit_needs_for_a_point(k, prune, most):
    x = torch.randn((2**23, 128), generator=torch.Generator("cuda").manual_seed(0), dtype=torch.float16, device="cuda")
    model = KMeans(k, n_init=2, max_iter=4, random_state=0, prune=prune)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.fit(x)
    assert (
        torch.cuda.max_memory_allocated() - before <= most * len(x) + 64 * k * 128
    )  # and eight float64 copies of the centres
