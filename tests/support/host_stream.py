"""Stands in for `kernelproof.gpu.streams.Stream`, so that the real launchers run the real kernels, built by g++."""

import ctypes
import functools
import hashlib
import math
import platform
import re
import struct
import subprocess
import tempfile
import threading
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from card_limits import CARDS

from kernelproof.gpu.jit import HOPPER_ONLY
from kernelproof.lab.tutorial import cuda

INCLUDE = Path(__file__).with_name("include")
BUILDS = Path(__file__).parents[2] / ".pytest_cache" / "host-builds"
FLAGS = [f"-I{INCLUDE}", f"-I{cuda.HOST_HEADER.parent}", "-DSTREAM_LAUNCH"]
FLAGS += ["-march=native"]  # for fp16 conversions
GUARD_BYTES = 64
POISON = 0xA5


def kernel_names(program):
    return re.findall(r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)\(", program.source())


@functools.cache
def build(program):
    includes = [cuda.HOST_HEADER.name, "hopper_on_host.h" if HOPPER_ONLY in program.options else "mma_on_host.h"]
    # Parsing the standard library would take up to half of each build.
    header = compiled("".join(f'#include "{name}"\n' for name in includes), ".h.gch", "-xc++-header")
    source = cuda.with_entry_points(program.source(), kernel_names(program))
    return ctypes.PyDLL(str(compiled(source, ".so", "-shared", "-include", header.with_suffix(""), "-xc++")))


def compiled(source, suffix, *options):
    """Kept by content, so that parallel workers and later runs share the work."""
    files = [cuda.HOST_HEADER, *(path for path in sorted(INCLUDE.rglob("*")) if path.is_file())]
    command, headers = [cuda.HOST_COMPILER, FLAGS, options], [path.read_text(encoding="utf-8") for path in files]
    key = hashlib.sha256(repr((platform.node(), compiler_version(), command, headers, source)).encode()).hexdigest()
    output = BUILDS / f"{key}{suffix}"
    if not output.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            cuda.compile_for_host(source, built := Path(scratch, output.name), *FLAGS, *options)
            built.replace(output)
    return output


@functools.cache
def compiler_version():
    """Only the g++ that precompiled a header can read it."""
    return subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout


class HostStream:
    """Fresh memory is poisoned and lies between guards, which every launch must leave alone."""

    device = torch.device("cpu")
    multiprocessors = 2

    def __init__(self, architecture=90):
        limits = CARDS[architecture]
        self.architecture, self.capability = architecture, divmod(architecture, 10)
        self.shared_limit, self.shared_per_multiprocessor = limits.shared_per_block, limits.shared_per_multiprocessor
        self.slow_float64 = limits.slow_float64
        self._guarded = weakref.WeakKeyDictionary()
        self._selected_by = []

    @contextmanager
    def selected(self):
        self._selected_by.append(threading.get_ident())
        try:
            yield
        finally:
            self._selected_by.remove(threading.get_ident())

    def _require_selected(self, name):
        assert threading.get_ident() in self._selected_by, f"{name}: outside selected(), a thread may have no context"

    def as_current(self):
        return nullcontext()

    def launch(self, program, name, blocks, threads, *arguments, shared_bytes=0):
        self._require_selected(name)
        assert shared_bytes <= self.shared_limit, f"{name} asks for {shared_bytes:,} bytes of shared memory"
        cuda.launch_on_host(build(program), name, blocks, threads, arguments, shared_bytes)
        for storage in list(self._guarded):
            for start in (storage.data_ptr(), storage.data_ptr() + storage.nbytes() - GUARD_BYTES):
                assert ctypes.string_at(start, GUARD_BYTES) == bytes([POISON]) * GUARD_BYTES, f"{name} wrote outside"

    def launch_with_params(self, program, name, blocks, threads, params, shared_bytes=0, *, pdl=False):
        self.launch(program, name, blocks, threads, *memoryview(params).cast("q"), shared_bytes=shared_bytes)

    def tensor_map(self, address, shape, strides, box_rows):
        """As tma_on_host.h reads it. The assertions are the driver's own conditions."""
        self._require_selected("tensor_map")
        assert address % 16 == 0 and strides[2] == 1 and all(stride % 8 == 0 for stride in strides[:2])
        assert min(shape) >= 1 and 1 <= box_rows <= 256
        return struct.pack("7q72x", address, *shape, *strides[:2], box_rows)

    def compile_error(self, program):
        self._require_selected(program.path.name)
        return None

    def capture(self, work):
        return work

    def empty(self, count, dtype=torch.uint8):
        shape = count if isinstance(count, tuple) else (count,)
        memory = torch.full((math.prod(shape) * dtype.itemsize + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8)
        self._guarded[memory.untyped_storage()] = None
        return memory[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    pinned = empty

    def record_stream(self, tensor):
        pass

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def zero(self, target, size):
        ctypes.memset(target, 0, size)

    def record_event(self):
        return self

    def wait_event(self, event):
        pass

    def is_capturing(self):
        return False

    def fork(self):
        return self

    def join(self):
        pass

    def synchronize(self):
        pass
