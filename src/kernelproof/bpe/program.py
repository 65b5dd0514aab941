"""What the kernels and their launchers agree on."""

from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.bpe import tables
from kernelproof.gpu.cuda import Program, Stream

TILE_THREADS = 256
TILE = 16 * TILE_THREADS - 2 * 80  # 16 bytes a thread, less two halos
LONG_SEGMENT = 33  # bytes from which a segment gets a warp instead of a thread
HUGE_SEGMENT = 4096  # and above which it gets a block
HUGE_THREADS = 1024
SUM_THREADS = 1024
TRANSCODE_CHARACTERS = 8 * TILE_THREADS
STATUS_BYTES = 32

KERNELS = Program(
    Path(__file__).parent / "kernels" / "bpe.cu",
    {
        **tables.CONSTANTS,
        "TILE_THREADS": TILE_THREADS,
        "TILE": TILE,
        "LONG_SEGMENT": LONG_SEGMENT,
        "HUGE_SEGMENT": HUGE_SEGMENT,
        "HUGE_THREADS": HUGE_THREADS,
        "SUM_THREADS": SUM_THREADS,
        "TRANSCODE_CHARACTERS": TRANSCODE_CHARACTERS,
    },
)


class Findings(NamedTuple):
    """`struct Report`. A fault is 0 when there is none, and otherwise inverted, as in `struct Status`."""

    total: int
    length: int
    long_segments: int
    not_utf8: int
    disallowed: int


class Report:
    """Pinned memory that a kernel writes its findings to, which saves a copy."""

    def __init__(self, stream: Stream) -> None:
        self._pinned = stream.pinned(len(Findings._fields), torch.int64)
        self._values = self._pinned.numpy()
        self.address = self._pinned.data_ptr()

    def read(self, stream: Stream) -> Findings:
        stream.synchronize()
        return Findings(*self._values.tolist())
