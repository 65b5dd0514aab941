"""Real processes, against one process on all the rows. Each group runs many cases, since starting one is slow."""

import os
import pickle
import signal
import warnings
from contextlib import nullcontext

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from kmeans_fits import assert_same_bits, assert_same_fit, chunks_of, whole_numbers
from kmeans_oracles import blobs
from real_ranks import Died, outcomes, results
from sklearn import cluster
from sklearn.base import clone

from kernelproof import KMeans
from kernelproof.gpu.ranks import RankError

X = blobs(600, 4, 5, spread=4)
WEIGHTS = np.random.default_rng(0).exponential(size=600)
FAR = np.concatenate([X[:3], [[500] * 4]])
CASES = [  # rows, weights, options, whether the sums are exact
    (X, None, {"n_init": 2}, False),
    (X, WEIGHTS, {"metric": "cosine", "n_clusters": 5}, False),
    (X, WEIGHTS, {"init": "random"}, False),
    (X, None, {"init": FAR}, False),
    (whole_numbers(600, 3, 5).astype("u2"), None, {"init": "random", "n_init": 2}, True),
    (torch.tensor(X).bfloat16(), None, {}, True),
    (np.stack([X, X[::-1] ** 2]), WEIGHTS, {}, False),
    (blobs(2400, 2, 50), None, {"n_clusters": 270, "max_iter": 1}, False),
]


@pytest.mark.parametrize(
    ("cuts", "rows", "backend", "where"),
    [
        ((0, 0.002, 1), None, "gloo", "cpu"),
        ((0, 0, 0.7, 1), 250, "gloo", "cpu"),
        pytest.param((0, 0.3, 0.3, 1), None, "gloo", "cpu", marks=pytest.mark.thorough),
        pytest.param((0, 1), None, "nccl", "cuda", marks=pytest.mark.gpu),
        pytest.param((0, 1), 250, "nccl", "cuda", marks=pytest.mark.gpu),
        pytest.param((0, 0.4, 1), None, "gloo", "cuda", marks=pytest.mark.gpu),
        pytest.param((0, 0, 1), 250, "gloo", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_shards_give_the_fit_of_one_process(cuts, rows, backend, where):
    common = {"n_clusters": 4, "max_iter": 6, "tol": 0.01, "random_state": 3, "device": where}

    def work(group, cases):
        models = []
        for x, weights, options, _ in cases:
            own = slice(*(int(cut * x.shape[-2]) for cut in cuts[group.rank() :][:2]))
            model = KMeans(**common | options, process_group=group)
            with chunks_of(rows) if rows else nullcontext():
                models.append(model.fit(x[..., own, :], sample_weight=None if weights is None else weights[own]))
        return models

    by_rank = results(len(cuts) - 1, work, CASES, backend=backend, seconds=500)
    for (x, weights, options, exact), models in zip(CASES, zip(*by_rank, strict=True), strict=True):
        labels = torch.cat([oracles.on_host(model.labels_) for model in models], -1)
        expected = KMeans(**common | options).fit(x, sample_weight=weights)
        for model in models:
            assert_same_fit(model, expected, bits=exact, labels=labels)
            assert (model.cluster_centers_ == models[0].cluster_centers_).all()
        if options.get("init") is FAR:
            expected = cluster.KMeans(4, init=FAR, max_iter=6, tol=0.01).fit(x)
            assert_same_fit(models[0], expected, bits=False, labels=labels)


def test_a_model_of_a_group():
    def work(group, x):
        own = x[:100] if group.rank() else np.empty((0, 4))  # of another dtype, and without weights
        model = KMeans(3, max_iter=2, device="cpu", process_group=group)
        distances = model.fit_transform(own, sample_weight=np.ones(100) if group.rank() else None)
        assert distances.shape == (len(own), 3) and model.predict(own).tolist() == model.labels_.tolist()
        if group.rank():  # alone
            assert -model.score(own) == pytest.approx(model.inertia_)
        twin = clone(model)
        assert twin.process_group is group and not hasattr(twin, "labels_")
        return pickle.dumps(model)

    first, second = map(pickle.loads, results(2, work, X.astype("f4")))
    assert first.cluster_centers_.dtype == np.float32 and first.process_group is None
    assert first.cluster_centers_.tolist() == second.cluster_centers_.tolist()  # without a seed
    assert first.predict(X).tolist() == oracles.nearest(X, first.cluster_centers_)


def test_weights_and_clusters_are_judged_over_all_ranks():
    options = {"n_clusters": 3, "max_iter": 2, "random_state": 0, "device": "cpu"}

    def work(group, x):
        def fit(rows, weight=None):
            return KMeans(**options, process_group=group).fit(rows, sample_weight=weight)

        own = np.array_split(x, 2)[group.rank()]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(np.array([[0], [1]]) + group.rank())  # three different rows, but only two on each rank
            fit(np.array([[0], [0]]) + group.rank())
        return fit(own), fit(own, 0.5), fit(own, 1 + group.rank()), [str(each.message)[:31] for each in caught]

    expected = KMeans(**options).fit(X, sample_weight=np.repeat([1, 2], 300))
    for plain, equal, unequal, messages in results(2, work, X):
        assert (equal.cluster_centers_ == plain.cluster_centers_).all() and equal.inertia_ == plain.inertia_ / 2
        np.testing.assert_allclose(unequal.cluster_centers_, expected.cluster_centers_, rtol=1e-12)
        assert messages == ["Number of distinct clusters (2)"]


def test_one_rank_s_mistake_is_raised_on_all(tmp_path):
    nan = X[:50].copy()
    nan[41, 1] = np.nan
    own_faults = [
        ({"x": nan}, "NaN or infinity in row 41"),
        ({"x": X[0]}, "must be [N, d]"),
        ({"weights": -WEIGHTS[:50]}, "sample_weight is negative"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"memory_limit": 9}, "too small"),
        ({"init": X[:2]}, "init has 2 centres"),
    ]
    disagreements = [
        ({"x": X[:50, :3]}, "number of features: rank 0 has 4, and rank 1 has 3"),
        ({"x": X[:50].astype("f4")}, "dtype of x"),
        ({"weights": WEIGHTS[:50]}, "having sample_weight"),
        ({"n_clusters": 4}, "n_clusters: rank 0 has 3, and rank 1 has 4"),
        ({"random_state": 1}, "random_state"),
        ({"init": X[:3]}, "init"),
        ({"tol": None}, "tol"),
        ({"checkpoint": tmp_path / "file"}, "having a checkpoint"),
    ]

    def work(group, rows):
        def error_of(x=rows, weights=None, **options):
            try:
                KMeans(**{"n_clusters": 3, "device": "cpu"} | options, process_group=group).fit(x, None, weights)
            except Exception as error:
                return type(error), str(error)

        errors = [error_of(**(change if group.rank() == 1 else {})) for change, _ in own_faults + disagreements]
        return errors, error_of(n_clusters=151), error_of(checkpoint=tmp_path), error_of(max_iter=1)

    for rank, (errors, too_few, unwritable, afterwards) in enumerate(results(3, work, X[:50])):
        for (kind, message), (_, expected) in zip(errors, own_faults + disagreements, strict=True):
            theirs = rank != 1 and "disagree" not in message
            assert kind is (RankError if theirs else ValueError) and expected in message
            assert message.startswith("rank 1 failed") == theirs
        assert "n_samples=150" in too_few[1] and "must name a file" in unwritable[1] and afterwards is None


def test_a_killed_rank_stops_the_others_and_the_fit_resumes(tmp_path):
    options = {
        "n_clusters": 5,
        "max_iter": 6,
        "tol": None,
        "random_state": 0,
        "device": "cpu",
        "checkpoint_interval": 0,
    }

    def work(group, x, names, victim):
        from kernelproof.kmeans import dispatch

        calls, sums = [], dispatch.sums

        def counted(*given):
            calls.append(1)
            return os.kill(os.getpid(), signal.SIGKILL) if (group.rank(), len(calls)) == (victim, 8) else sums(*given)

        dispatch.sums, own = counted, np.array_split(x, 3)[group.rank()]
        with chunks_of(100):
            return [
                KMeans(**options, process_group=group, checkpoint=tmp_path / name).fit(own) for name in names
            ], calls

    first, killed, third = outcomes(3, work, X, ["broken"], 1, seconds=60)
    assert isinstance(killed, Died)
    assert all(type(other) is RankError and "has died" in str(other) for other in (first, third))
    (tmp_path / "alone").write_bytes((tmp_path / "broken").read_bytes())

    by_rank = results(3, work, X, ["broken", "unbroken"], None)
    for models, calls in by_rank:
        assert_same_bits(*models)
        assert len(calls) == 2 * (3 + 6)
    alone = KMeans(**options, checkpoint=tmp_path / "alone").fit(X)
    assert_same_fit(by_rank[0][0][0], alone, bits=False, labels=np.concatenate([m[0].labels_ for m, _ in by_rank]))
