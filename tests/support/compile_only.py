"""Makes launchers compile their kernels for a chosen card and run nothing. That needs no driver.

Every launch, of Triton or CUDA C++, is held to the card's limits, and raises `DoesNotFit` beyond them.
`pretend` changes Triton for the whole process, which must have started without TRITON_INTERPRET.
"""

import math
import mmap
import sys
from typing import NamedTuple

import torch
import triton
from card_limits import CARDS, Usage, check_launch
from host_stream import HostStream
from resource_usage import cuda_usage, triton_usage
from triton.backends.compiler import GPUTarget

from kernelproof.gpu import card as cards
from kernelproof.gpu import streams
from kernelproof.gpu.jit import CompileError

MAP_NORESERVE = 0x4000


class Launch(NamedTuple):
    usage: Usage
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int  # dynamic
    resident: int  # blocks that an SM holds at once


def untouched(shape, dtype=torch.uint8):
    """Zeros that take no memory until they are written, so that the largest sizes can be tried."""
    shape = shape if isinstance(shape, tuple) else (shape,)
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 20:
        return torch.zeros(shape, dtype=dtype)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=dtype).view(shape)


class Card(HostStream):
    """Stands in for Triton's driver and for the project's stream."""

    def __init__(self, architecture):
        super().__init__(architecture)
        self.multiprocessors = CARDS[architecture].multiprocessors
        self.compiled = {}  # Triton's kernels by hash
        self.programs = set()
        self.launches = []
        self.allowed_spills = {}  # bytes by kernel name. Say why, where you set one
        self._usages = {}

    def get_current_device(self):
        return self.architecture  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def empty(self, count, dtype=torch.uint8):
        return untouched(count, dtype)

    pinned = empty

    def compile_error(self, program):
        try:
            self._kernels_of(program)
        except CompileError as error:
            return str(error)
        return None

    def launch(self, program, name, blocks, threads, *arguments, shared_bytes=0):
        assert blocks > 0, f"{name}: the driver refuses an empty grid"
        self.programs.add(program)
        self.check(self._kernels_of(program)[name], (blocks,), threads, shared_bytes)

    def launch_with_params(self, program, name, blocks, threads, params, shared_bytes=0, *, pdl=False):
        assert not pdl or self.architecture >= 90, f"{name}: programmatic dependent launch needs sm_90"
        self.launch(program, name, blocks, threads, shared_bytes=shared_bytes)

    def compile(self, function, *arguments, grid=(1,), **options):
        kernel = function.warmup(*arguments, grid=(1,), **options)
        self.compiled[kernel.hash] = kernel
        if kernel.hash not in self._usages:
            self._usages[kernel.hash] = triton_usage(kernel)
        if callable(grid):
            grid = grid(dict(zip(function.arg_names, arguments, strict=False)) | options)
        self.check(self._usages[kernel.hash], tuple(grid), 32 * kernel.metadata.num_warps, kernel.metadata.shared)

    def check(self, usage, grid, threads, shared_bytes):
        allowed = self.allowed_spills.get(usage.name, 0)
        resident = check_launch(self.architecture, usage, grid, threads, shared_bytes, allowed)
        self.launches.append(Launch(usage, grid, threads, shared_bytes, resident))

    def _kernels_of(self, program):
        if program not in self._usages:
            self._usages[program] = cuda_usage(program.source(), self.architecture, program.options)
        return self._usages[program]


def pretend(architecture):
    """Until the next call, the stream, `card_of` and Triton's target are this card's, whatever the device."""
    card = Card(architecture)
    triton.runtime.driver.set_active(card)
    streams.current_stream = lambda device: card
    triton.JITFunction.__getitem__ = lambda function, grid: (
        lambda *args, **kwargs: card.compile(function, *args, grid=grid, **kwargs)
    )
    limits = card.multiprocessors, card.shared_limit, card.shared_per_multiprocessor
    facts, replaced = cards.Card(f"sm_{architecture}", card.capability, *limits, 8 * 10**9), cards.card_of

    def card_of(device):
        return facts

    for name, module in list(sys.modules.items()):  # some have imported it by name
        if name.startswith("kernelproof.") and vars(module).get("card_of") is replaced:
            module.card_of = card_of
    return card
