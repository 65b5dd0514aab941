"""Mini-batches, against running sums in NumPy and against scikit-learn's MiniBatchKMeans."""

import pickle
from contextlib import nullcontext

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from kmeans_fits import chunks_of
from kmeans_oracles import blobs
from real_ranks import results
from sklearn.cluster import MiniBatchKMeans

from kernelproof import KMeans

X = blobs(600, 5, 4, spread=3)
WEIGHTS = np.random.default_rng(0).exponential(size=600) * (np.arange(600) % 7 > 0)
SPANS = [slice(0, 200), slice(200, 201), slice(201, 450), slice(450, 600)]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def running_means(centres, batches, cosine=False, totals=None):
    """Every row joins the sum of the centre that was nearest when it came."""
    centres, totals = np.array(centres, float), np.zeros(len(centres)) if totals is None else totals.astype(float)
    sums = centres * totals[:, None]
    centres = unit(centres) if cosine else centres
    for rows, weights in batches:
        rows, weights = unit(rows) if cosine else rows, np.broadcast_to(1 if weights is None else weights, len(rows))
        labels = oracles.nearest(rows, centres)
        np.add.at(sums, labels, rows * weights[:, None])
        np.add.at(totals, labels, weights)
        seen = totals > 0
        centres[seen] = unit(sums[seen]) if cosine else sums[seen] / totals[seen, None]
    return centres


@pytest.mark.parametrize("weighted", [False, True])
def test_follows_scikit_learn(device, weighted):
    ours, theirs = KMeans(6, X[:6], device=device), MiniBatchKMeans(6, init=X[:6], n_init=1, reassignment_ratio=0)
    for span in SPANS:
        for model in (ours, theirs):
            model.partial_fit(X[span], sample_weight=WEIGHTS[span] if weighted else None)
        np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=1e-11)
        assert (ours.labels_.tolist(), ours.n_steps_) == (theirs.labels_.tolist(), theirs.n_steps_)
        assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-11)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("rows", [None, 77], ids=["whole", "chunks"])
def test_centres_are_running_means_through_a_pickle(device, metric, rows):
    batches = list(zip((X[span] for span in SPANS), (WEIGHTS[:200], 1e-3, None, 5.0), strict=True))
    model = KMeans(6, X[:6], metric=metric, device=device)
    with chunks_of(rows) if rows else nullcontext():
        for x, weights in batches:
            model = pickle.loads(pickle.dumps(model.partial_fit(x, sample_weight=weights)))
    expected = running_means(X[:6], batches, metric == "cosine")
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11)


@pytest.mark.parametrize("weights", [None, 3.0, WEIGHTS[:400]], ids=["plain", "equal", "weighted"])
def test_goes_on_from_a_fit(device, weights):
    model = KMeans(5, tol=0, random_state=0, device=device).partial_fit(X[::-1]).fit(X[:400], sample_weight=weights)
    assert not hasattr(model, "n_steps_")
    totals = np.bincount(model.labels_, np.broadcast_to(1 if weights is None else weights, 400))
    expected = running_means(model.cluster_centers_, [(X[400:], None), (X[:3], None)], totals=totals)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[400:]).partial_fit(X[:3])
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11)


def test_one_direction_goes_on_from_a_fit_as_if_it_had_seen_all_the_rows(device):
    model = KMeans(1, metric="cosine", device=device).fit(X[:400], sample_weight=WEIGHTS[:400])
    model.partial_fit(X[400:] + 3, sample_weight=WEIGHTS[400:])
    expected = unit(WEIGHTS[None] @ unit(np.concatenate([X[:400], X[400:] + 3])))
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_the_first_call_is_an_iteration_of_fit_from_the_same_seed(device, init):
    x = torch.tensor(X, device=device).half()
    options = {"n_clusters": 7, "init": init, "max_iter": 1, "random_state": 3, "device": device}
    found, expected = KMeans(**options).partial_fit(x), KMeans(**options).fit(x)
    assert found.cluster_centers_.equal(expected.cluster_centers_) and found.labels_.equal(expected.labels_)


def test_the_first_call_keeps_each_problem_s_best_start(device):
    x, starts = (
        np.array([[[0.0], [1], [10]], [[0], [10], [11]]]),
        iter([[[0], [1]], [[0], [10]], [[0], [10]], [[10], [11]]]),
    )
    model = KMeans(2, lambda *_, **__: next(starts), 2, device=device).partial_fit(x)
    assert model.cluster_centers_.tolist() == [[[0.5], [10]], [[0], [10.5]]]


def test_a_batch_is_its_problems_apart(device):
    x, weights = X.reshape(3, 200, 5), WEIGHTS.reshape(3, 200) * [[1], [1e200], [1e-200]]
    model = KMeans(4, x[:, :4], device=device)
    for span in (slice(120), slice(120, None)):
        model.partial_fit(x[:, span], sample_weight=weights[:, span])
    for found, rows, own in zip(model.cluster_centers_, x, weights, strict=True):
        expected = running_means(rows[:4], [(rows[:120], own[:120]), (rows[120:], own[120:])])
        np.testing.assert_allclose(found, expected, rtol=1e-11)
    np.testing.assert_allclose(model.inertia_, -model.score(x[:, 120:], sample_weight=weights[:, 120:]), rtol=1e-12)


def test_small_shares_add_up_in_float32_centres(device):
    model = KMeans(1, device=device).partial_fit(np.float32([[1]]), sample_weight=2**25)
    for _ in range(8):  # each moves the mean by a quarter of float32's spacing
        model.partial_fit(np.float64([[2]]))
    assert (model.cluster_centers_.dtype, model.cluster_centers_.item()) == (np.float32, 1 + 2**-22)


def test_centres_that_the_caller_sets_are_used(device):
    model = KMeans(3, [[0], [10], [50]], device=device).partial_fit([[0], [2], [10]])
    model.cluster_centers_[1] = 20
    assert model.partial_fit([[4], [22]]).cluster_centers_.tolist() == [[2], [21], [50]]
    model.set_params(n_clusters=1).cluster_centers_ = np.array([[7.0]])
    assert model.partial_fit([[1], [2]]).cluster_centers_.tolist() == [[1.5]]


def test_rows_that_cancel_leave_a_direction_as_it_was(device):
    model = KMeans(1, [[0, 1]], metric="cosine", device=device).partial_fit([[2, 0], [-1, 0]])
    assert model.cluster_centers_.tolist() == [[0, 1]]
    assert model.partial_fit([[3, 0]]).cluster_centers_.tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("x", "weights", "options", "message"),
    [
        (np.where(np.arange(600)[:, None] == 555, np.nan, X), None, {}, "NaN or infinity in row 555"),
        (X[:, :4], None, {}, "X has 4 features"),
        (X[:0], None, {}, "no rows"),
        (X, 0, {}, "zero for every row"),
        (X.reshape(2, 300, 5), None, {}, r"centres \[2, 3, 5\], but cluster_centers_ is \[3, 5\]"),
        (X, None, {"n_clusters": 4}, r"centres \[4, 5\], but"),
        (np.full((9, 5), 1e308), None, {}, "overflows"),
    ],
)
def test_a_failed_call_leaves_the_estimator_as_it_was(device, x, weights, options, message):
    model = KMeans(3, random_state=0, device=device).partial_fit(X).set_params(**options)
    before = {name: oracles.on_host(value).tolist() for name, value in vars(model).items() if hasattr(value, "shape")}
    with chunks_of(100), pytest.raises(ValueError, match=message):
        model.partial_fit(x, sample_weight=weights)
    assert {name: oracles.on_host(getattr(model, name)).tolist() for name in before} == before and model.n_steps_ == 1


def test_rows_that_the_caller_has_labelled_minus_one_have_no_weight(device):
    model = KMeans(3, random_state=0, device=device).fit(X[:400])
    model.labels_[::3] = -1
    totals = np.bincount(model.labels_[model.labels_ >= 0])
    expected = running_means(model.cluster_centers_, [(X[400:], None)], totals=totals)
    np.testing.assert_allclose(model.partial_fit(X[400:]).cluster_centers_, expected, rtol=1e-11)


def test_a_fit_without_its_labels_is_not_forgotten_in_silence():
    model = KMeans(3, max_iter=1, device="cpu").fit(X)
    del model.labels_
    with pytest.raises(ValueError, match="labels_, which have been removed"):
        model.partial_fit(X)


def test_the_first_call_needs_a_row_for_each_cluster():
    model = KMeans(3, device="cpu")
    with pytest.raises(ValueError, match="more than the rows"):
        model.partial_fit(X[:2])
    assert vars(model) == vars(KMeans(3, device="cpu"))


def test_ranks_take_one_step_together():
    options = {"n_clusters": 4, "max_iter": 2, "random_state": 0, "device": "cpu"}

    def work(group, x):
        def own(rows):
            return np.array_split(rows, 2)[group.rank()]

        models = [KMeans(**options, process_group=group) for _ in range(2)]
        models[0].partial_fit(own(x[:300])), models[1].fit(own(x[:300]))
        return [model.partial_fit(own(x[300:])).partial_fit(own(x[:1])) for model in models]

    expected = KMeans(**options).partial_fit(X[:300]), KMeans(**options).fit(X[:300])
    expected = [model.partial_fit(X[300:]).partial_fit(X[:1]) for model in expected]
    for models in results(2, work, X):
        for found, alone in zip(models, expected, strict=True):
            np.testing.assert_allclose(found.cluster_centers_, alone.cluster_centers_, rtol=1e-12)
            assert found.inertia_ == pytest.approx(alone.inertia_, rel=1e-12)
