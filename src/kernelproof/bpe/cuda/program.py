"""The constants and structs that the kernels share with their launchers."""

from enum import IntFlag
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kernelproof.bpe.cuda import tables
from kernelproof.bpe.cuda.variant import Variant
from kernelproof.gpu.jit import Program
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.upload import ROW_BYTES

TILE_THREADS = 256
LONG_SEGMENT = 33  # bytes from which a segment gets a warp instead of a thread
HUGE_SEGMENT = 4096  # and above which it gets a block
HUGE_THREADS = 1024
SUM_THREADS = 1024
TRANSCODE_CHARACTERS = 8 * TILE_THREADS
STATUS_BYTES = 32
MARKS_WORDS = 5  # in `struct Marks`


class Rule(IntFlag):
    """What one call does with an added token."""

    ALLOWED = 1
    DISALLOWED = 2
    NORMALIZED = 4
    LSTRIP = 8
    RSTRIP = 16
    SINGLE_WORD = 32


class Step(IntFlag):
    """What one pass of `kernels/rewrite.cuh` does."""

    NFC = 1  # goes with none of the next three
    METASPACE = 2
    PREFIX_TEXTS = 4
    PREFIX_AFTER_TOKENS = 8
    IN_NORMALIZER = 16  # before the normalized tokens are found; and a stretch that starts with a space gets another
    CONTINUES = 32  # the first text gets no prefix
    VALIDATES = 64  # the UTF-8, since the text is not split as it stands


def tile_bytes(variant: Variant) -> int:
    """16 bytes per thread, less two halos. Each holds a short segment, an added token, and context for the split."""
    context = 64 if variant.split_by_automaton else 16
    return 16 * TILE_THREADS - 2 * (LONG_SEGMENT - 1 + variant.special_bytes + context)


@cache
def kernels_for(variant: Variant, shared_per_multiprocessor: int) -> Program:
    return Program(
        Path(__file__).parents[1] / "kernels" / "bpe.cu",
        {
            **tables.constants(variant),
            **{str(rule.name): rule.value for rule in (*Rule, *Step)},
            "TILE_THREADS": TILE_THREADS,
            "TILE": tile_bytes(variant),
            "LONG_SEGMENT": LONG_SEGMENT,
            "HUGE_SEGMENT": HUGE_SEGMENT,
            "HUGE_THREADS": HUGE_THREADS,
            "SUM_THREADS": SUM_THREADS,
            "TRANSCODE_CHARACTERS": TRANSCODE_CHARACTERS,
            "ROW_BYTES": ROW_BYTES,
            "SHARED_PER_SM": shared_per_multiprocessor,
        },
    )


TILE = tile_bytes(Variant())  # GPT-2's


class Summary(NamedTuple):
    """`struct Summary`. An error is 0 when there is none, and otherwise inverted, as in `struct Status`."""

    total: int
    length: int
    long_segments: int
    not_utf8: int
    disallowed: int
    unresolved: int = 0
    rewritten: int = 0


class PinnedSummary:
    """Pinned memory that a kernel writes the summary to, which saves a copy."""

    def __init__(self, stream: Stream) -> None:
        self._pinned = stream.pinned(len(Summary._fields), torch.int64)
        self._values = self._pinned.numpy()
        self.address = self._pinned.data_ptr()

    def read(self, stream: Stream) -> Summary:
        stream.synchronize()
        return Summary(*self._values.tolist())
