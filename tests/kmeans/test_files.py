"""`.npy` files as one data set, against the array that they would make."""

import os
import pickle
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
from kmeans_fits import assert_same_bits, chunks_of, whole_numbers
from kmeans_oracles import blobs

from kernelproof import KMeans
from kernelproof.kmeans import budget
from kernelproof.kmeans.chunked import pipeline
from kernelproof.kmeans.inputs import files

X = blobs(500, 6, 4, spread=3)
OPTIONS = {"n_clusters": 5, "max_iter": 4, "random_state": 0}


@pytest.fixture
def saved(tmp_path):
    def save(*arrays):
        paths = [tmp_path / f"part {number}.npy" for number in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
        return paths

    return save


def awkward_parts(x):
    swapped = x[131:132].astype(x.dtype.newbyteorder())
    return np.array([]), x[:131], swapped, x[:0], np.asfortranarray(x[132:400]), np.empty((0, 2), "u1"), x[400:], x[:0]


@pytest.mark.parametrize("dtype", ["f2", "f8", "u2"])
@pytest.mark.parametrize("rows", [None, 131], ids=["whole", "chunks"])
def test_files_give_the_bits_of_their_joined_array(device, saved, monkeypatch, dtype, rows):
    monkeypatch.setattr(pipeline, "STAGING_BYTES", 3000)
    x, weights = (X + 100).astype(dtype), np.arange(500) % 3 / 7
    paths = saved(*awkward_parts(x))
    with chunks_of(rows) if rows else nullcontext():
        found, expected = (KMeans(**OPTIONS, device=device).fit(data, sample_weight=weights) for data in (paths, x))
        assert_same_bits(found, expected)
        for method in (found.predict, found.transform, found.score):
            assert np.array_equal(method(tuple(map(str, paths))), method(x))


@pytest.mark.parametrize("x", [X, np.asfortranarray(X, ">f4"), X.reshape(2, 250, 6)], ids=["plain", "awkward", "batch"])
def test_one_path_is_its_array(device, saved, monkeypatch, tmp_path, x):
    saved(x)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same_bits(*(KMeans(**OPTIONS, device=device).fit(data) for data in ("~/part 0.npy", x)))


def test_the_cpu_does_not_join_files_of_more_than_a_chunk(saved, monkeypatch):
    x = whole_numbers(8000, 64, 3)
    paths, options = saved(*np.split(x.astype(">f8"), 4)), OPTIONS | {"init": "random", "max_iter": 1, "device": "cpu"}
    expected = KMeans(**options).fit(x)
    monkeypatch.setattr(budget, "CHUNK_BYTES", x.nbytes // 16)
    monkeypatch.setattr(pipeline, "load", None)
    tracemalloc.start()  # sees NumPy's arrays
    try:
        found = KMeans(**options).fit(paths)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()
    assert np.array_equal(found.cluster_centers_, expected.cluster_centers_)


@pytest.mark.gpu
def test_files_that_fit_the_gpu_are_read_once(saved, monkeypatch):
    x = np.random.default_rng(0).standard_normal((400_000, 96), np.float32)
    paths, passes, run = saved(*np.split(x, [5, 250_001])), [], pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *given: passes.append(1) or run(*given))
    assert_same_bits(KMeans(**OPTIONS).fit(paths), KMeans(**OPTIONS).fit(x))
    assert len(passes) == 1


def test_few_files_are_open_at_once_and_none_afterwards(saved, monkeypatch):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    if not os.path.isdir("/proc/self/fd"):  # noqa: PTH112
        pytest.skip("needs /proc")
    paths, before, counts, map_file = saved(*np.split(X, 50)), descriptors(), [], files._map
    monkeypatch.setattr(files, "MAPPED_AT_ONCE", 4)
    monkeypatch.setattr(files, "_map", lambda file: counts.append(descriptors()) or map_file(file))
    KMeans(**OPTIONS, device="cpu").fit(paths)
    assert len(counts) == 50 and max(counts) <= before + 5 and descriptors() <= before


def test_a_checkpoint_knows_the_rows_however_they_are_filed(saved, tmp_path):
    model = KMeans(**OPTIONS | {"random_state": None}, device="cpu", checkpoint=tmp_path / "fit.npz")
    expected = pickle.loads(pickle.dumps(model.fit(saved(X[:100], X[100:]))))
    for same in (saved(X[:7], X[7:300], X[300:]), X):
        assert_same_bits(model.fit(same), expected)
    with pytest.raises(ValueError, match="is from another fit: the checksum"):
        model.fit(saved(X[100:], X[:100]))


def test_a_function_takes_initial_rows_from_files(saved):
    def init(x, k, random_state):
        assert x.shape == X.shape and np.array_equal(x[98:-1:3], X[98:-1:3]) and np.array_equal(x[-1], X[-1])
        with pytest.raises(IndexError):
            x[len(x)]
        return x[random_state.choice(len(x), k)]

    assert_same_bits(*(KMeans(**OPTIONS, init=init, device="cpu").fit(data) for data in (saved(X[:100], X[100:]), X)))


def with_value(value, dtype="f8"):
    x = X[:20].astype(dtype)
    x[13, 2] = value
    return x


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (X[:, :5], r"part 1\.npy has 5 features, but .*part 0\.npy has 6"),
        (X.astype("f4"), r"part 1\.npy is float32, but .*part 0\.npy is float64"),
        (X[0], r"part 1\.npy: x must be \[N, d\]"),
        (np.float64(1), r"part 1\.npy: x must be \[N, d\]"),
        (X[None], r"must be \[N, d\], but .*part 1\.npy is \[1, 500, 6\]"),
        (X.astype(object), r"part 1\.npy holds pickled objects"),
        (X * 1j, r"part 1\.npy must hold real numbers, not complex128"),
        (with_value(np.inf), r"NaN or infinity in row 13 of .*part 1\.npy$"),
    ],
    ids=["width", "dtype", "vector", "scalar", "batch", "objects", "complex", "infinity"],
)
def test_a_file_of_the_wrong_array_is_named(saved, second, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**OPTIONS, device="cpu").fit(saved(X, second, X))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: good[:-1], "is cut short: .* takes 24,000 bytes, and it has 23,999"),
        (lambda good: good[:40], "is cut short, or is not a .npy file"),
        (lambda good: b"", "is cut short, or is not a .npy file"),
        (lambda good: pickle.dumps(X), "is cut short, or is not a .npy file"),
        (lambda good: good.replace(b"}", b"(", 1), "is cut short, or is not a .npy file"),
        (lambda good: good + good, "has 24,128 bytes after its array"),
    ],
    ids=["data", "header", "nothing", "pickle", "garbled", "two arrays"],
)
def test_a_damaged_file_is_named(saved, damage, message):
    paths = saved(X, X)
    paths[1].write_bytes(damage(paths[1].read_bytes()))
    for data in (paths, paths[1]):
        with pytest.raises(ValueError, match=rf"part 1\.npy {message}"):
            KMeans(**OPTIONS, device="cpu").fit(data)


@pytest.mark.parametrize("kind", [str, object])
def test_a_rank_s_share_of_the_paths_may_be_an_array(saved, kind):
    share = np.array_split(np.array(saved(X[:100], X[100:], X + 1), kind), 2)[0]
    assert_same_bits(*(KMeans(**OPTIONS, device="cpu").fit(data) for data in (share, X)))


def test_other_mistakes_with_files(saved, tmp_path):
    model = KMeans(**OPTIONS, device="cpu")
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        model.fit([*saved(X), tmp_path / "absent.npy"])
    with pytest.raises(OSError, match=tmp_path.name):
        model.fit(tmp_path)
    with pytest.raises(TypeError, match=r"sorted\(paths\)"):
        model.fit(tmp_path.glob("*.npy"))
    with pytest.raises(ValueError, match="names no files"):
        model.fit(sorted(tmp_path.glob("*.npz")))
    with pytest.raises(TypeError, match="also holds a ndarray"):
        model.fit([*saved(X), X])
    with pytest.raises(ValueError, match="n_samples=0"):
        model.fit(saved(np.array([]), X[:0]))
    with pytest.raises(ValueError, match=r"part 0\.npy"):
        model.fit(saved(np.array([])))
    with pytest.raises(ValueError, match=r"beyond 2⁵³.* in row 13 of .*part 1\.npy"):
        model.fit(saved(X.astype("i8"), with_value(2**60, "i8")))
    with pytest.raises(ValueError, match=r"sample_weight is negative.* in row 500$"):
        model.fit(saved(X, X[:1]), sample_weight=499.5 - np.arange(501))


def test_a_file_that_is_replaced_during_a_fit_is_named(saved):
    source = files.open_files(saved(X, X))
    saved(X, X[:9])
    with pytest.raises(ValueError, match=r"part 1\.npy has changed"):
        list(source.pieces(slice(None)))
