import numpy as np
import pytest
import torch

from kernelproof.gpu import streams, upload


@pytest.fixture(params=["host build", pytest.param("gpu", marks=pytest.mark.gpu)])
def stream(request):
    if request.param == "gpu":
        return streams.current_stream(torch.device("cuda", 0))
    return request.getfixturevalue("host_stream")


@pytest.mark.parametrize("sizes", [[], [0], [1], [63, 0, 0, 70], [256], [257], [0, 5000, 1, 0, 12_345, 0]])
def test_parts_arrive_end_to_end(stream, monkeypatch, sizes):
    monkeypatch.setattr(upload, "SLOT_BYTES", 128)
    monkeypatch.setattr(upload, "PARALLEL_BYTES", 48)
    rng = np.random.default_rng(0)
    parts = [rng.integers(0, 256, size, np.uint8) for size in sizes]
    target = stream.empty(sum(sizes))
    uploader = upload.Uploader(stream)
    uploader.upload(stream, target.data_ptr(), [upload.Span(part.ctypes.data, len(part)) for part in parts])
    stream.synchronize()
    assert bytes(target.tolist()) == b"".join(parts)


@pytest.mark.parametrize(("runs", "longest"), [(1, 1), (30_000, 9), (4, 5000)])
def test_scattered_rows(stream, runs, longest):
    """The second case goes round the ring."""
    rng = np.random.default_rng(0)
    memory = rng.integers(0, 256, (10_001, upload.ROW_BYTES), np.uint8).ravel()
    rows = memory[-memory.ctypes.data % upload.ROW_BYTES :][: 10_000 * upload.ROW_BYTES].reshape(10_000, -1)
    firsts, counts = rng.integers(0, 5000, runs), rng.integers(1, longest + 1, runs)
    expected = np.concatenate([rows[first : first + count] for first, count in zip(firsts, counts, strict=True)])
    target = stream.empty(expected.shape)
    upload.Uploader(stream).upload_rows(
        stream, target.data_ptr(), firsts + rows.ctypes.data // upload.ROW_BYTES, counts
    )
    assert np.array_equal(target.cpu().numpy(), expected)
