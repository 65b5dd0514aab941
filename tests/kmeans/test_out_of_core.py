"""Fits in chunks, against scikit-learn, float64 and the fit in one piece."""

import tracemalloc
import weakref
from unittest import mock

import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from kmeans_fits import assert_same_fit, chunks_of, few_rows, whole_numbers
from kmeans_oracles import blobs, gaussian
from marks import thorough
from sklearn import cluster
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelproof import KMeans
from kernelproof.kmeans import budget, dispatch
from kernelproof.kmeans.chunked import pipeline
from kernelproof.kmeans.init import plusplus
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.source import ArraySource

pytestmark = pytest.mark.filterwarnings("ignore:k-means.. exceeds memory_limit")

X = blobs(700, 5, 6, spread=3)
WEIGHTS = np.random.default_rng(1).exponential(size=700) * (np.arange(700) % 9 > 0)


def both(x, rows, device, weights=None, **options):
    options = {"n_clusters": 6, "random_state": 0, "max_iter": 12, "device": device, **options}
    with chunks_of(rows):
        chunked = KMeans(**options).fit(x, sample_weight=weights)
    return chunked, KMeans(**options).fit(x, sample_weight=weights)


@pytest.fixture
def passes(monkeypatch):
    """The number of chunks in each pass."""
    seen, run = [], pipeline.run

    def counted(sources, spans, *rest):
        seen.append(len(spans))
        run(sources, spans, *rest)

    monkeypatch.setattr(pipeline, "run", counted)
    return seen


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("empty", [False, True])
def test_follows_scikit_learn(device, passes, weights, empty):
    start = X[1:7].copy()
    start[2] += 1000 * empty
    weights = None if weights is None else weights + 0.1  # it would move a row without weight
    expected = cluster.KMeans(6, init=start, n_init=1, tol=1e-3).fit(X, sample_weight=weights)
    found = KMeans(6, start, tol=1e-3, device=device, memory_limit=100_000).fit(X, sample_weight=weights)
    assert min(passes) > 3
    assert_same_fit(found, expected, bits=False)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_a_seed_gives_the_fit_in_one_piece(device, init, metric, weights):
    assert_same_fit(*both(X, 233, device, weights, n_clusters=4, init=init, metric=metric, n_init=2), bits=False)


@pytest.mark.parametrize("metric", ["euclidean", thorough("cosine")])
def test_more_centres_than_a_subsample_can_judge(device, monkeypatch, metric):
    monkeypatch.setattr(plusplus, "MAX_SUBSAMPLE", 128)
    assert_same_fit(*both(X, 300, device, WEIGHTS, n_clusters=40, max_iter=1, metric=metric), bits=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16])
def test_exact_sums_give_the_same_bits(device, dtype):
    x = torch.from_numpy(whole_numbers(500, 7, 30)).to(dtype)
    assert_same_fit(*both(x, 171, device, np.arange(500) % 4, n_clusters=30, max_iter=4), bits=True)


def test_a_chunk_s_whole_sums_are_recovered_from_its_means(device):
    x, labels = whole_numbers(3000, 40, 5), np.random.default_rng(0).integers(60, size=3000, dtype="i4")
    expected = np.zeros((61, 41))
    np.add.at(expected, labels, np.column_stack([x, np.ones(3000)]))
    points = Points(torch.tensor(x[None], device=device))
    assert dispatch.sums(points, torch.tensor(labels[None], device=device), 61)[0].tolist() == expected.tolist()


@pytest.mark.parametrize("rows", [1, 13])
def test_any_length_of_chunk(device, rows):
    assert_same_fit(*both(whole_numbers(13, 1, 2), rows, device, n_clusters=3), bits=True)


def test_a_batch_keeps_its_problems_apart(device, monkeypatch):
    monkeypatch.setattr(plusplus, "GROUP_ELEMENTS", 2 * 200 * 200)
    x = np.stack([blobs(200, 3, 4, seed, spread) for seed, spread in enumerate((0.1, 9, 4))])
    chunked, whole = both(x, 77, device, WEIGHTS[:600].reshape(3, 200), n_clusters=4, n_init=2)
    assert len(set(whole.n_iter_)) > 1
    assert_same_fit(chunked, whole, bits=False)


def test_empty_clusters_take_the_farthest_rows_with_weight(device):
    x = np.array([[0.0], [50], [1], [-7], [2], [7], [9], [-1]])
    with chunks_of(3):
        model = KMeans(3, [[0], [1e3], [2e3]], max_iter=1, device=device).fit(x, sample_weight=x[:, 0] != 50)
    assert model.cluster_centers_.tolist() == [[9 / 5], [9], [-7]]  # of -7 and 7, the earlier


def test_equally_far_rows_on_a_grid():
    x = np.random.default_rng(0).integers(6, size=(300, 2))
    assert_same_fit(*both(x, 110, "cpu", n_clusters=30, init="random", max_iter=3), bits=True)


@few_rows
def test_fewer_different_rows_than_clusters(device):
    chunked, _ = both(np.tile([[0.1, 3], [0.7, 1]], (20, 1)), 7, device, n_clusters=4)
    assert chunked.n_iter_ == 1 and chunked.inertia_ < 1e-28


def test_an_iteration_is_one_pass(device, passes):
    with chunks_of(400):
        KMeans(6, X[:6], max_iter=5, tol=None, device=device).fit(X)
    assert passes == [2] * 6  # and one for the labels


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_predict_score_and_transform(device, passes, metric):
    model = KMeans(6, X[:6], max_iter=2, metric=metric, device=device).fit(X)
    model.set_params(memory_limit=100_000)
    x = oracles.unit(X) if metric == "cosine" else X
    assert model.predict(X).tolist() == oracles.nearest(x, model.cluster_centers_)
    np.testing.assert_allclose(model.transform(X), oracles.distances(x, model.cluster_centers_), rtol=1e-11)
    expected = oracles.inertia(x, model.cluster_centers_, WEIGHTS)
    assert -model.score(X, sample_weight=WEIGHTS) == pytest.approx(expected, rel=1e-12)
    assert len(passes) == 3 and min(passes) > 3


def test_data_on_the_device_is_cut_into_views(device):
    chunked, whole = both(torch.from_numpy(X).to(device).T.contiguous().T, 300, device, WEIGHTS)
    assert chunked.labels_.device == device
    assert_same_fit(chunked, whole, bits=False)


class Allocations(TorchDispatchMode):
    """The most that this thread's new tensors held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        given = {leaf.untyped_storage() for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)}
        for storage in {leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)} - given:
            self.alive[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


LAYOUTS = {
    "plain": lambda x: x.astype("f4"),
    "big-endian": lambda x: x.astype(">f4"),
    "by columns": lambda x: np.asfortranarray(x, "f4"),
    "uint16": lambda x: x.astype("u2"),
    "long double": lambda x: x.astype("g"),
    "bool": lambda x: x > np.median(x),
}


@pytest.mark.parametrize(
    "layout", ["big-endian", "by columns", "uint16", "backwards", thorough("long double"), thorough("bool")]
)
def test_a_read_only_file_is_never_copied_whole(tmp_path, monkeypatch, layout):
    np.save(tmp_path / "x.npy", LAYOUTS.get(layout, LAYOUTS["plain"])(np.abs(whole_numbers(3000, 64, 3))))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")[:: -1 if layout == "backwards" else 1]
    options = {"n_clusters": 3, "init": "random", "max_iter": 1, "tol": None, "random_state": 0, "device": "cpu"}
    expected = KMeans(**options).fit(np.array(x))
    model = KMeans(**options, memory_limit=2 * 10**6)
    longest, part = [], ArraySource.part
    monkeypatch.setattr(ArraySource, "part", lambda *given: longest.append((found := part(*given)).shape[1]) or found)
    tracemalloc.start()  # sees NumPy's arrays
    try:
        model.fit(x)
        assert tracemalloc.get_traced_memory()[1] < x.size * 3
    finally:
        tracemalloc.stop()
    assert max(longest) < len(x) / 5
    assert_same_fit(model, expected, bits=True)


def test_the_cpu_streams_a_large_file_that_it_cannot_read_in_place(tmp_path, monkeypatch, passes):
    monkeypatch.setattr(budget, "CHUNK_BYTES", 5000)
    for layout, streamed in (("plain", False), ("big-endian", True), ("by columns", True)):
        np.save(tmp_path / f"{layout}.npy", LAYOUTS[layout](X))
        passes.clear()
        KMeans(2, max_iter=1, device="cpu").fit(np.load(tmp_path / f"{layout}.npy", mmap_mode="r"))
        assert bool(passes) == streamed


@pytest.mark.parametrize(
    ("d", "k", "options", "limit"),
    [
        (128, 2, {"metric": "cosine"}, 6 << 20),
        thorough(2, 64, {"init": "random"}, 4 << 20),
        thorough(16, 200, {}, 48 << 20),
        thorough(1024, 64, {"init": "random", "metric": "cosine"}, 16 << 20),
    ],
)
def test_memory_stays_within_the_limit(passes, tmp_path, d, k, options, limit):
    n = limit // (12 * (d + k))
    x, weights = gaussian(n, d, dtype=torch.float64), torch.ones(n, dtype=torch.float64)
    model = KMeans(
        k, max_iter=1, random_state=0, device="cpu", memory_limit=limit, checkpoint=tmp_path / "c", **options
    )
    with Allocations() as fitting:
        model.fit(x, sample_weight=weights)
    with Allocations() as transforming:
        distances = model.transform(x)
    assert min(passes) > 3
    assert limit / 8 < fitting.peak <= limit + 20 * n
    assert transforming.peak <= limit + distances.nbytes


@pytest.mark.filterwarnings("error")
def test_only_data_that_does_not_fit_the_gpu_is_streamed(monkeypatch):
    def plan(free, limit=None):
        monkeypatch.setattr(budget, "free_memory", lambda device: free)
        source = ArraySource(np.broadcast_to(np.zeros(128, "f2"), (10**8, 128)))
        return budget.plan(source, torch.device("cuda", 0), limit, budget.Work(1024, plusplus=True))

    assert plan(31e9).resident and plan(80e9, limit=31 * 10**9).resident  # 25.6 GB, and 44 bytes a row
    assert plan(80e9, limit=10**10) == plan(20e9, limit=10**12) == (False, 2**20)
    with pytest.warns(UserWarning, match="streams it from the host"):
        assert plan(27e9) == (False, 2**20)
        assert 0 < plan(5e8).chunk_rows * 256 * pipeline.STAGES < 5e8
    with pytest.raises(torch.OutOfMemoryError, match="1,000 are free"):
        plan(1000, limit=10**9)


def test_an_allocator_that_keeps_no_count_streams_only_under_a_limit(monkeypatch):
    monkeypatch.setattr("kernelproof.gpu.card.card_of", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9, 80 * 10**9))  # its pool has the rest
    monkeypatch.setattr(torch.cuda, "memory_allocated", mock.Mock(side_effect=RuntimeError("no getDeviceStats")))
    source, gpu = ArraySource(np.broadcast_to(np.zeros(128, "f2"), (10**8, 128))), torch.device("cuda", 0)
    assert budget.plan(source, gpu, None, budget.Work(1024)).resident
    assert budget.plan(source, gpu, 10**10, budget.Work(1024)) == (False, 2**20)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_a_gpu_with_little_room(pinned):
    x = gaussian(2**21, 128, dtype=torch.float16)  # 512 MiB
    x, options = x.pin_memory() if pinned else x, {"max_iter": 3, "random_state": 0}
    expected = KMeans(256, **options).fit(x)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_fit(KMeans(256, memory_limit=200 << 20, **options).fit(x), expected, bits=True)
    assert torch.cuda.max_memory_allocated() - before <= 200 << 20

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((before + (450 << 20)) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(UserWarning, match="streams it from the host"):
            assert_same_fit(KMeans(256, **options).fit(x), expected, bits=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("value", "metric", "message"), [(np.nan, "euclidean", "NaN or infinity"), (0, "cosine", "x is zero")]
)
def test_a_bad_row_is_named_by_its_place_in_the_whole(device, monkeypatch, value, metric, message):
    monkeypatch.setattr(plusplus, "GROUP_ELEMENTS", 1)
    x, model = X.copy(), KMeans(2, metric=metric, device=device)
    x[654] = value
    with chunks_of(100):
        with pytest.raises(ValueError, match=f"{message} in row 654$"):
            model.fit(x)
        with pytest.raises(ValueError, match=f"{message} in row 304 of problem 1$"):
            model.fit(x.reshape(2, 350, 5))
        assert not hasattr(model, "labels_")
        with pytest.raises(ValueError, match=f"{message} in row 654$"):
            model.fit(X[:50]).predict(x)


@pytest.mark.parametrize(
    ("limit", "error", "message"),
    [("1GB", TypeError, "must be an integer"), (0, ValueError, "at least 1"), (500, ValueError, "too small.* need")],
)
def test_bad_limits(limit, error, message):
    with pytest.raises(error, match=f"memory_limit.*{message}"):
        KMeans(2, device="cpu", memory_limit=limit).fit(X)


def test_too_many_clusters_are_not_blamed_on_the_limit():
    with pytest.raises(ValueError, match="n_clusters=701 is more than the rows"):
        KMeans(701, device="cpu", memory_limit=100_000).fit(X)


def test_a_subsample_beyond_the_limit_is_announced():
    with pytest.warns(UserWarning, match="exceeds memory_limit"):
        KMeans(2, max_iter=1, device="cpu", memory_limit=200_000).fit(X)


def test_in_inference_mode(device):
    with torch.inference_mode():
        assert_same_fit(*both(X, 400, device, max_iter=1), bits=False)
