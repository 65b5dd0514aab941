"""Sparse matrices, against their dense arrays."""

from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse
from kmeans_fits import assert_same_bits, chunks_of, whole_numbers

from kernelproof import KMeans
from kernelproof.kmeans import budget
from kernelproof.kmeans.inputs import sparse

X = np.abs(whole_numbers(300, 9, 4)) % 200 * (np.random.default_rng(0).random((300, 9)) < 0.3)
X[:2] = X[100:200] = X[-1] = 0
OPTIONS = {"n_clusters": 4, "max_iter": 3, "random_state": 0}


@pytest.mark.parametrize(
    ("form", "dtype"), [("csr_array", "f4"), ("csc_matrix", "i8"), ("coo_array", "u2"), ("lil_matrix", "?")]
)
@pytest.mark.parametrize("rows", [None, 100], ids=["whole", "chunks"])
def test_a_matrix_gives_the_bits_of_its_dense_array(device, monkeypatch, form, dtype, rows):
    monkeypatch.setattr(sparse, "BLOCK_ELEMENTS", 97)
    x, weights = X.astype(dtype), np.arange(300) % 5 / 3
    matrix = getattr(scipy.sparse, form)(x)
    with chunks_of(rows) if rows else nullcontext():
        found, expected = (KMeans(**OPTIONS, device=device).fit(data, sample_weight=weights) for data in (matrix, x))
        assert_same_bits(found, expected)
        for method in (found.predict, found.transform, found.score):
            assert np.array_equal(method(matrix), method(x))


def test_entries_at_one_place_add_up_and_the_matrix_is_left_as_it_is(device):
    matrix = scipy.sparse.csr_array(([1.0, 2, 4, 8], [1, 0, 1, 0], [0, 3, 4]), (2, 2))
    assert KMeans(1, device=device).fit(matrix).cluster_centers_.tolist() == [[5, 2.5]]
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([1, 2, 4, 8], [1, 0, 1, 0])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{}, {"max_points_per_centroid": 50}], ids=["all", "sample"])
def test_no_more_than_a_chunk_is_ever_dense(device, monkeypatch, options):
    expected = KMeans(**OPTIONS, **options, init="random", device=device).fit(X)
    lengths, read = [], sparse.SparseSource.read
    monkeypatch.setattr(budget, "CHUNK_BYTES", 40 * X[0].nbytes)
    monkeypatch.setattr(
        sparse.SparseSource, "read", lambda *given: lengths.append(len((part := read(*given))[0])) or part
    )
    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", None)
    model = KMeans(**OPTIONS, **options, init="random", device=device).fit(scipy.sparse.csr_array(X))
    assert model.predict(scipy.sparse.csr_array(X)).tolist() == expected.labels_.tolist()
    assert max(lengths) == 40 and np.array_equal(model.cluster_centers_, expected.cluster_centers_)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN or infinity in row 250"), (2**53 + 1, "beyond 2⁵³.* in row 250")]
)
def test_a_bad_value_is_named_by_its_row(value, message):
    x = X.astype(type(value))
    x[250, 3] = value
    with chunks_of(70), pytest.raises(ValueError, match=message):
        KMeans(**OPTIONS, device="cpu").fit(scipy.sparse.csr_array(x))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (scipy.sparse.coo_array(X[2]), r"sparse x must be \[N, d\]"),
        (scipy.sparse.csr_array((9, 5000)), "5,000 features"),
        (scipy.sparse.csr_array(X * 1j), "Complex data"),
    ],
)
def test_a_matrix_that_cannot_be_clustered(matrix, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**OPTIONS, device="cpu").fit(matrix)
