"""Host memory to the GPU at close to the speed of the link."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.gpu.cuda import Stream

Bytes = NDArray[np.uint8]

SLOT_BYTES = 2 << 20
STEP_BYTES = 384 << 10  # of a small upload: the link carries one step while the next is staged
MAX_WORKERS = 8  # one core copies at a fraction of the link's speed


class Uploader:
    """Copies through a fixed ring of pinned memory, two slots a worker, since the driver is slow from pageable memory.

    Synchronise the stream between two uploads: the ring is reused.
    """

    def __init__(self, stream: Stream) -> None:
        self._workers = min(MAX_WORKERS, os.cpu_count() or 1)
        self._pinned = stream.pinned(2 * self._workers * SLOT_BYTES)
        self._ring: Bytes = self._pinned.numpy()
        self._address = self._pinned.data_ptr()
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="kernelproof-upload")

    def upload(self, stream: Stream, target: int, parts: Sequence[Bytes]) -> None:
        """Queues the copy of `parts`, end to end, to the device address `target`."""
        starts = [0, *accumulate(map(len, parts))]
        size = starts[-1]

        def send(begin: int, end: int, staged_at: int) -> None:
            _fill(self._ring[staged_at : staged_at + end - begin], parts, starts, begin)
            stream.copy(target + begin, self._address + staged_at, end - begin)

        def work(worker: int) -> None:
            sent: list[Any] = []
            with stream.selected():
                for turn, begin in enumerate(range(worker * SLOT_BYTES, size, self._workers * SLOT_BYTES)):
                    if turn >= 2:
                        sent.pop(0).synchronize()
                    send(begin, min(begin + SLOT_BYTES, size), (2 * worker + turn % 2) * SLOT_BYTES)
                    sent.append(stream.mark())

        if size <= 2 * SLOT_BYTES:
            for begin in range(0, size, STEP_BYTES):
                send(begin, min(begin + STEP_BYTES, size), begin)
            return
        jobs = [self._pool.submit(work, worker) for worker in range(self._workers)]
        try:
            for job in jobs:
                job.result()
        finally:
            wait(jobs)  # after an interrupt too: the caller is about to free what the workers use


def _fill(staged: Bytes, parts: Sequence[Bytes], starts: list[int], begin: int) -> None:
    """Fills `staged` from the concatenation of `parts`, from byte `begin` on. NumPy releases the GIL meanwhile."""
    index, filled = bisect_right(starts, begin) - 1, 0
    while filled < len(staged):
        skip = begin + filled - starts[index]
        piece = parts[index][skip : skip + len(staged) - filled]
        staged[filled : filled + len(piece)] = piece
        filled += len(piece)
        index += 1
