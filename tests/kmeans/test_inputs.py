from collections import deque
from functools import partial

import kmeans_oracles as oracles
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from kmeans_oracles import gaussian

from kernelproof.kmeans import KMeans, assign, update
from kernelproof.kmeans.inputs import source
from kernelproof.kmeans.inputs.points import MAX_CLUSTERS, MAX_DIMENSIONS, MAX_ROWS
from kernelproof.kmeans.inputs.validation import validate_values

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = gaussian(40, 6).mul(20).abs().round().numpy()
CENTRES = X[:5] + 0.25


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def inside_records(x):
    """Rows an odd number of bytes apart."""
    records = np.zeros(len(x), [("flag", "u1"), ("row", x.dtype, x.shape[1])])
    records["row"] = x
    return records["row"]


HOST_FORMS = {
    "list": np.ndarray.tolist,
    "frame": pd.DataFrame,
    "nullable frame": lambda x: pd.DataFrame(x).astype("Int64"),
    "read-only": read_only,
    "column-major": np.asfortranarray,
    "rows reversed": lambda x: x[::-1].copy()[::-1],
    "columns reversed": lambda x: x[:, ::-1].copy()[:, ::-1],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": inside_records,
    "nothing masked": np.ma.masked_invalid,
    **{name: lambda x, name=name: x.astype(name) for name in ("uint16", "uint32", "uint64", "longdouble", "object")},
}


@pytest.mark.parametrize("form", HOST_FORMS)
def test_host_arrays_give_numpy_results(device, form):
    labels = assign(HOST_FORMS[form](X), CENTRES, device=device)
    assert (type(labels), labels.dtype) == (np.ndarray, np.int32)
    assert labels.tolist() == oracles.nearest(X, CENTRES)


def test_a_memory_map_is_read_where_it_lies(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert validate_values(mapped, "cpu")[0].data_ptr() == mapped.ctypes.data
    assert not mapped.flags.writeable
    assert KMeans(3, random_state=0).fit(mapped).inertia_ == KMeans(3, random_state=0).fit(X).inertia_


def test_a_tensor_keeps_a_temporary_array_alive():
    values, _ = validate_values(np.full((1000, 100), 7.0), "cpu")
    litter = [np.ones((1000, 100)) for _ in range(4)]
    assert values.sum() == 7 * litter[0].sum()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int64"])
def test_views_with_adjacent_features_are_not_copied(device, dtype):
    x = torch.zeros((3, 20, 9), dtype=getattr(torch, dtype), device=device)
    for view in (x, x[1], x[:, ::2, 1:8], x.transpose(0, 1), x[0, :1].expand(5, 9), x[0, :, :1], x[0, :1].T[::2]):
        values, _ = validate_values(view, device)
        assert (values.data_ptr(), values.stride(2), values.ndim) == (view.data_ptr(), 1, 3)


def test_results_go_back_to_the_device_of_x(device):
    x = torch.tensor(X)
    assert assign(x, torch.tensor(CENTRES, device=device), device=device).device == x.device
    assert assign(x.to(device), CENTRES, device="cpu").device == device


def test_gradients_are_not_tracked(device):
    x = torch.tensor(X, device=device, requires_grad=True)
    model = KMeans(5, init=x[:5] * 1, device=device).fit(x, sample_weight=x[:, 0] + 1)
    assert not model.cluster_centers_.requires_grad
    assert not model.transform(x).requires_grad


def test_booleans_count_as_zero_and_one(device):
    model = KMeans(1, device=device).fit(np.array([[True], [False], [True], [True]]))
    assert model.cluster_centers_.tolist() == [[0.75]]


def test_bfloat16_centres_reach_numpy_as_float32(device):
    centres = update(np.array([[1.0], [2.0]]), [0, 0], torch.zeros((1, 1), dtype=torch.bfloat16), device=device)
    assert (centres.dtype, centres.tolist()) == (np.float32, [[1.5]])


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (None, TypeError, "x must be an array of numbers"),
        ("points.npy", TypeError, "x must be an array of numbers"),
        ([["1", "2"]], TypeError, "x must be an array of numbers"),
        ([[1, 2], [3]], ValueError, "x must be an array of numbers"),
        (np.zeros((2, 6), "datetime64[s]"), TypeError, "datetime64"),
        (np.ma.masked_greater(X, 3), ValueError, "x has masked values"),
        (X * 1j, ValueError, "x is torch.complex"),
        (scipy.sparse.csr_array(X), TypeError, "x must be dense"),
        (torch.tensor(X).to_sparse(), TypeError, "x must be a dense"),
        (3.0, ValueError, r"x must be \[N, d\] or \[B, N, d\], not \[\]"),
        (X[0], ValueError, r"not \[6\]. Reshape"),
        (X[None, None], ValueError, r"not \[1, 1, 40, 6\]"),
        (X[:, :0], ValueError, "x has 0 feature"),
        (np.zeros((2, MAX_DIMENSIONS + 1)), ValueError, "x has 4,097 features"),
        (np.broadcast_to(X[0], (MAX_ROWS + 1, 6)), ValueError, "x has 2,147,418,113 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_data_is_refused_by_name(x, error, message):
    with pytest.raises(error, match=message):
        assign(x, CENTRES)


def calls_with(x, device="cpu"):
    model = KMeans(5, CENTRES, max_iter=1, device=device).fit(X)
    yield from (partial(call, x) for call in (model.fit, model.predict, model.transform, model.score))
    yield partial(assign, x, CENTRES, device=device)
    yield partial(update, x, np.zeros(40, int), CENTRES, device=device)


@pytest.mark.parametrize(
    "shards",
    [[X, X], (X, X[:9]), [X], [torch.tensor(X).bfloat16()] * 2, [pd.DataFrame(X)] * 2, [X.tolist(), X], deque([X, X])],
    ids=["equal", "uneven", "one", "tensors", "frames", "mixed", "deque"],
)
def test_a_list_of_arrays_is_not_taken_for_a_batch(shards):
    for call in calls_with(shards):
        with pytest.raises(ValueError, match=r"np\.concatenate.*np\.stack"):
            call()


def test_lists_of_rows_and_nested_lists_are_arrays():
    expected = oracles.nearest(X, CENTRES)
    for rows in (list(X), tuple(torch.tensor(X))):
        assert KMeans(3, random_state=0).fit(rows).inertia_ == KMeans(3, random_state=0).fit(X).inertia_
        assert assign(rows, CENTRES).tolist() == expected
    assert assign([X.tolist()] * 2, [CENTRES, CENTRES]).tolist() == [expected] * 2


@pytest.mark.parametrize(("dtype", "value"), [("i8", 2**53 + 1), (">i8", -(2**53) - 1), ("u8", 2**64 - 1)])
def test_integers_that_float64_would_round_are_refused(device, monkeypatch, dtype, value):
    monkeypatch.setattr(source, "BLOCK_ELEMENTS", 60)
    x = X.astype(dtype)
    x[0, 0], x[33, 2] = 2**53, value
    for call in calls_with(x, device):
        with pytest.raises(ValueError, match=r"x has an integer beyond 2⁵³.* in row 33\. Subtract an offset"):
            call()
    with pytest.raises(ValueError, match="centroids has an integer beyond"):
        assign(X, x, device=device)


@pytest.mark.parametrize("shape", [(6,), (5, 7), (0, 6), (1, 5, 6), (MAX_CLUSTERS + 1, 6)])
def test_centroids_of_the_wrong_shape_are_refused(shape):
    with pytest.raises(ValueError, match="centroids must"):
        assign(X, torch.zeros(()).expand(shape))


def test_a_batch_of_centroids_must_match_the_batch():
    with pytest.raises(ValueError, match=r"centroids must be \[K, 6\] or \[2, K, 6\] to match x, not \[3, 5, 6\]"):
        assign(X.reshape(2, 20, 6), np.zeros((3, 5, 6)))


@pytest.mark.gpu
def test_cupy_is_read_in_place_and_comes_back_as_cupy():
    import cupy

    x = cupy.asarray(X)
    assert validate_values(x[::2], None)[0].data_ptr() == x.data.ptr
    assert assign(x[::-1], cupy.asarray(CENTRES)).tolist() == oracles.nearest(X, CENTRES)[::-1]
    model = KMeans(3, random_state=0).fit(x.reshape(2, 20, 6), sample_weight=cupy.ones(20))
    results = [
        model.cluster_centers_,
        model.labels_,
        model.inertia_,
        model.n_iter_,
        model.transform(x.reshape(2, 20, 6)),
    ]
    assert {type(result) for result in results} == {cupy.ndarray}


@pytest.mark.gpu
def test_cupy_and_torch_streams_wait_for_each_other():
    import cupy

    centres, data = torch.tensor(CENTRES, device="cuda"), cupy.asarray(X)
    x = cupy.empty_like(data)
    x[...] = data
    assign(x, centres).copy()  # compiling later would hide a race
    x.fill(0)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream, torch.cuda.stream(torch.cuda.Stream()):
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)
        x[...] = data
        labels = assign(x, centres).copy().get()
    assert labels.tolist() == oracles.nearest(X, CENTRES)
