"""The order of copies and work, on streams that run as early or as late as a GPU may."""

import ctypes
import threading
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from host_stream import HostStream
from kmeans_fits import assert_same_fit, chunks_of, whole_numbers

from kernelproof import KMeans
from kernelproof.kmeans import reference
from kernelproof.kmeans.chunked import pipeline
from kernelproof.kmeans.inputs.source import ArraySource

CPU = torch.device("cpu")
SPANS = [slice(first, min(first + 4, 39)) for first in range(0, 39, 4)]


class Queue(HostStream):
    """If `late`, nothing queued happens until the host waits for it."""

    def __init__(self, late, second=None):
        super().__init__()
        self.late, self.second, self.sources = late, second, []
        self.waiting, self.queued, self.lock = deque(), 0, threading.Lock()

    def add(self, action):
        with self.lock:
            self.queued += 1
            self.waiting.append((self.queued, action))
        if not self.late:
            self.synchronize()

    def copy(self, target, source, size):
        self.sources.append(source)
        self.add(partial(ctypes.memmove, target, source, size))

    def record_event(self):
        event = HostStream()
        event.synchronize = partial(self.synchronize, self.queued)
        return event

    def wait_event(self, event):
        self.add(event.synchronize)

    def fork(self):
        return self.second

    def synchronize(self, through=np.inf):
        with self.lock:
            while self.waiting and self.waiting[0][0] <= through:
                self.waiting.popleft()[1]()


@pytest.fixture(params=["late copies", "late work", "both late"])
def stream(request, monkeypatch):
    stream = Queue(request.param != "late copies", Queue(request.param != "late work"))
    monkeypatch.setattr(pipeline, "stream_of", lambda device: stream)
    return stream


@pytest.mark.parametrize("staging_bytes", [1, 72, 96, 1000])  # under a row, some rows, one problem, a whole chunk
def test_work_sees_each_chunk_whole(stream, monkeypatch, staging_bytes):
    monkeypatch.setattr(pipeline, "STAGING_BYTES", staging_bytes)
    x, weights = torch.arange(2 * 39 * 3).view(2, 39, 3), torch.arange(78.0).view(2, 39, 1)
    seen = [torch.zeros_like(x), torch.zeros_like(weights)]

    def work(span, chunk):
        for target, part in zip(seen, chunk, strict=True):
            stream.add(partial(target[:, span].copy_, part))

    pipeline.run([ArraySource(x), ArraySource(weights)], SPANS, CPU, work)
    stream.synchronize()
    assert seen[0].equal(x) and seen[1].equal(weights)


def test_later_chunks_are_sent_while_one_is_worked_on(stream, monkeypatch):
    sent = threading.Semaphore(0)
    monkeypatch.setattr(stream.second, "copy", lambda *_: sent.release())

    def work(span, chunk):
        due = pipeline.STAGES if span.start == 0 else span in SPANS[: 1 - pipeline.STAGES]
        assert all(sent.acquire(timeout=30) for _ in range(due))

    pipeline.run([ArraySource(torch.zeros(39, 3))], SPANS, CPU, work)


def test_pinned_data_is_sent_from_where_it_lies(stream, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    x = torch.zeros(39, 3)
    pipeline.run([ArraySource(x)], SPANS, CPU, lambda *_: None)
    assert stream.second.sources == [x[span].data_ptr() for span in SPANS]


@pytest.mark.parametrize("failing", ["work", "reader"])
def test_an_error_leaves_nothing_in_flight(stream, failing):
    x = np.zeros((39, 3), object)
    x[21, 0] = "text" if failing == "reader" else 0

    def work(span, chunk):
        if span.start > 21:
            raise ValueError("from the work")

    with pytest.raises(ValueError, match="array of numbers" if failing == "reader" else "from the work"):
        pipeline.run([ArraySource(x)], SPANS, CPU, work)
    assert not stream.second.waiting
    assert not any(thread.name.startswith("kmeans-reader") for thread in threading.enumerate())


def test_a_streamed_fit_on_the_kernels(kernel_device, monkeypatch):
    from kernelproof.kmeans.cuda import assignment, distances
    from kernelproof.kmeans.cuda.update import full

    x, weights = whole_numbers(70, 8, 3).astype("f2"), np.arange(70) % 3
    expected = KMeans(3, x[:3], max_iter=1, tol=None, device="cpu").fit(x, sample_weight=weights)
    if kernel_device == CPU:
        monkeypatch.setattr(pipeline, "stream_of", lambda device: Queue(False, Queue(True)))
        monkeypatch.setattr(reference, "assign", lambda *given: assignment.Assigner(*given).run())
        monkeypatch.setattr(reference, "cluster_sums", full.cluster_sums)
        monkeypatch.setattr(reference, "squared_distances", distances.squared_distances)
    with chunks_of(41):
        found = KMeans(3, x[:3], max_iter=1, tol=None, device=kernel_device).fit(x, sample_weight=weights)
    assert_same_fit(found, expected, bits=True)
