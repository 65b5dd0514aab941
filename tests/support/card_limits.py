"""The seven supported architectures' limits, and the check of a launch against them.

The figures are those of the CUDA C++ Programming Guide, kept apart from the library's own table so that they test it.
"""

import math
from typing import NamedTuple

KB = 1024
REGISTERS_PER_THREAD = 255
REGISTERS_PER_PARTITION = 16 * KB  # an SM has four, and a warp lives in one
THREADS_PER_BLOCK = 1024
GRID = 2**31 - 1, 65_535, 65_535
TENSOR_MEMORY_COLUMNS = 512


class Limits(NamedTuple):
    shared_per_block: int  # static plus dynamic
    shared_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    multiprocessors: int  # of a typical card
    slow_float64: bool


CARDS = {
    75: Limits(64 * KB, 64 * KB, 1024, 16, 40, True),  # T4
    80: Limits(163 * KB, 164 * KB, 2048, 32, 108, False),  # A100
    86: Limits(99 * KB, 100 * KB, 1536, 16, 28, True),  # RTX 3060
    89: Limits(99 * KB, 100 * KB, 1536, 24, 58, True),  # L4
    90: Limits(227 * KB, 228 * KB, 2048, 32, 132, False),  # H100
    100: Limits(227 * KB, 228 * KB, 2048, 32, 148, False),  # B200
    120: Limits(99 * KB, 100 * KB, 1536, 24, 170, True),  # RTX 5090
}


class Usage(NamedTuple):
    """What a compiled kernel needs."""

    name: str
    registers: int  # per thread
    spilled: int  # bytes per thread
    static_shared: int
    max_threads: int = THREADS_PER_BLOCK  # this and the next are its __launch_bounds__
    min_blocks: int = 1
    tensor_memory: int = 0  # columns


class DoesNotFit(AssertionError):
    pass


def check_launch(architecture, usage, grid, threads, dynamic_shared, allowed_spills=0):
    """Raises `DoesNotFit` with every excess, or returns how many blocks an SM holds at once."""
    card, warps, shared = CARDS[architecture], math.ceil(threads / 32), usage.static_shared + dynamic_shared
    per_warp = 32 * 8 * math.ceil(usage.registers / 8)
    needs = [
        ("bytes of shared memory", shared, card.shared_per_block),
        ("registers per thread", usage.registers, REGISTERS_PER_THREAD),
        ("registers per block", per_warp * 4 * math.ceil(warps / 4), 4 * REGISTERS_PER_PARTITION),
        ("bytes of spills", usage.spilled, allowed_spills),
        ("threads per block", threads, min(usage.max_threads, THREADS_PER_BLOCK)),
        ("threads per SM", usage.min_blocks * usage.max_threads, card.threads_per_multiprocessor),
        ("blocks per SM", usage.min_blocks, card.blocks_per_multiprocessor),
        ("columns of tensor memory", usage.tensor_memory, TENSOR_MEMORY_COLUMNS),
        *((f"blocks along {axis}", *sizes) for axis, *sizes in zip("xyz", grid, GRID, strict=False)),
    ]
    if excesses := [f"{need:,} {what}, above {limit:,}" for what, need, limit in needs if need > limit]:
        raise DoesNotFit(f"{usage.name} on sm_{architecture}: {'; '.join(excesses)}")
    reserved = card.shared_per_multiprocessor - card.shared_per_block
    return min(
        card.blocks_per_multiprocessor,
        card.threads_per_multiprocessor // (32 * warps),
        4 * (REGISTERS_PER_PARTITION // per_warp) // warps,
        card.shared_per_multiprocessor // max(shared + reserved, 1),
    )
