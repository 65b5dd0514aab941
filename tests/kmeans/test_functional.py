import kmeans_oracles as oracles
import numpy as np
import pytest
import torch
from kmeans_oracles import gaussian

from kernelproof.kmeans import assign, update

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int64]


@pytest.mark.parametrize(("n", "k", "d"), [(1, 1, 1), (3, 70, 2), (257, 10, 3), (130, 129, 96), (65, 3, 4096)])
def test_awkward_shapes(device, n, k, d):
    x, centres = gaussian(n, d).to(device), gaussian(k, d, seed=1).to(device)
    labels = assign(x, centres, device=device)
    assert (labels.dtype, labels.device) == (torch.int32, device)
    assert labels.tolist() == oracles.nearest(x, centres)
    moved = update(x, labels, centres, device=device)
    torch.testing.assert_close(moved.cpu(), oracles.means(x, labels, centres).float())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_with_wider_centroids(device, dtype):
    x = gaussian(300, 16).mul(20).add(100).to(device, dtype)
    centres = gaussian(9, 16, seed=1, dtype=torch.float64).mul(20).add(100).to(device)
    labels = assign(x, centres, device=device)
    assert labels.tolist() == oracles.nearest(x, centres)
    moved = update(x, labels, centres, device=device)
    torch.testing.assert_close(moved.cpu(), oracles.means(x, labels, centres), rtol=1e-6, atol=0)


def test_centroids_are_not_rounded_to_the_dtype_of_x(device):
    x, centres = torch.ones((1, 1), dtype=torch.float16), np.array([[1 + 2e-12], [1 - 1e-12]])
    assert assign(x, centres, device=device).tolist() == [1]


def test_integer_centroids_move_to_fractions(device):
    assert update([[1], [2]], [0, 0], [[0], [7]], device=device).tolist() == [[1.5], [7]]


@pytest.mark.parametrize("shared", [False, True])
def test_batches(device, shared):
    x, weights = gaussian(70, 3, 16).to(device).transpose(0, 1), gaussian(3, 70).abs()
    centres = gaussian(3, 5, 16, seed=1)
    given = centres[0] if shared else centres
    centres = given.expand(3, 5, 16)
    labels = assign(x, given, device=device)
    assert labels.tolist() == oracles.nearest(x, centres)
    moved = update(x, labels, given, sample_weight=weights, device=device)
    for b in range(3):
        torch.testing.assert_close(moved[b].cpu(), oracles.means(x[b], labels[b], centres[b], weights[b]).float())


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e30), (torch.float64, 1e-250), (torch.float64, 1e250)])
def test_cosine_ignores_length(device, dtype, scale):
    x, centres = gaussian(200, 16, dtype=dtype), gaussian(7, 16, seed=1, dtype=dtype)
    long_x = x * gaussian(200, 1, seed=2, dtype=dtype).exp() * scale
    labels = assign(long_x, centres * torch.arange(1, 8)[:, None], metric="cosine", device=device)
    assert labels.tolist() == (oracles.unit(x) @ oracles.unit(centres).T).argmax(1).tolist()
    moved = update(long_x, labels, centres, metric="cosine", device=device)
    torch.testing.assert_close(moved, oracles.unit(oracles.means(oracles.unit(x), labels, centres)).to(dtype))


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_row_without_a_direction_does_not_hold_its_centroid_still(device, dtype, value):
    x = np.array([[0, 2], [value, 0]], dtype)
    with pytest.raises(ValueError, match="x is zero, NaN or infinite in row 1"):
        update(x, [0, 0], [[1, 0]], metric="cosine", device=device)
    assert update(x, [0, -1], [[1, 0]], metric="cosine", device=device).tolist() == [[0, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_without_a_label_are_left_out(device, dtype):
    x = torch.tensor([[0, 2], [torch.nan, 0], [4, 0], [1, torch.inf], [0, 0]], dtype=dtype)
    centres = torch.tensor([[3, 0], [0, 1]], dtype=dtype)
    assert assign(x, centres, metric="cosine", device=device).tolist() == [1, -1, 0, -1, -1]
    labels = assign(x, centres, device=device)
    assert labels.tolist() == [1, -1, 0, -1, 1]
    assert update(x, labels, centres, device=device).tolist() == [[4, 0], [0, 1]]


def test_inexact_labels_are_nearly_as_near(device):
    x, centres = gaussian(500, 16), gaussian(20, 16, seed=1)
    distances = oracles.distances(x, centres)
    chosen = distances.gather(1, assign(x, centres, exact=False, device=device).long()[:, None])[:, 0]
    torch.testing.assert_close(chosen, distances.amin(1), rtol=1e-2, atol=0)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (0, 5, 4)])
def test_no_rows(device, shape):
    x, centres = np.zeros(shape), np.ones((3, 4))
    labels = assign(x, centres, device=device)
    assert labels.shape == shape[:-1]
    moved = update(x, labels, centres, device=device)
    np.testing.assert_array_equal(moved, np.ones((*shape[:-2], 3, 4)), strict=True)
    assert not np.shares_memory(moved, centres)


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 2, 1], IndexError, "labels: row 1"),
        ([0, 0, -2], IndexError, "labels: row 2"),
        ([2**32, 0, 0], IndexError, "labels: row 0"),
        (np.array([0, 2**64 - 1, 0], np.uint64), IndexError, "labels: row 1"),
        ([0.0, 1.0, 1.0], TypeError, "labels must be integers"),
        ([0, 1], ValueError, r"labels must be \[3\]"),
        ([[0, 1, 1]], ValueError, r"labels must be \[3\]"),
    ],
)
def test_bad_labels(device, labels, error, message):
    with pytest.raises(error, match=message):
        update(gaussian(3, 16), labels, gaussian(2, 16), device=device)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_bad_weights(device, weight):
    with pytest.raises(ValueError, match=r"sample_weight .* row 2$"):
        update(gaussian(3, 16), [0, 1, 1], gaussian(2, 16), sample_weight=[1, 0, weight], device=device)


def test_only_false_turns_exactness_off():
    with pytest.raises(TypeError, match="exact must be True or False"):
        assign([[0.0]], [[0.0]], exact=None)


def test_unknown_metric():
    with pytest.raises(ValueError, match="metric must be"):
        assign([[1]], [[1]], metric="manhattan")


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_assign_does_not_wait_for_the_gpu(metric, dtype):
    x, centres = gaussian(2, 500, 16, dtype=dtype).cuda(), gaussian(20, 16, seed=1, dtype=dtype).cuda()
    expected = assign(x, centres, metric=metric)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    asleep = torch.cuda.current_stream().record_event()
    labels = assign(x, centres, metric=metric)
    assert not asleep.query()
    assert torch.equal(labels, expected)
