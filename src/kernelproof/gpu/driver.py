"""The calls of the CUDA driver that CuPy does not wrap: TMA's tensor maps, and programmatic dependent launch (PDL)."""

import ctypes
import os
import struct
from functools import cache, lru_cache
from typing import Any

TENSOR_MAP_BYTES = 128
BOX_COLUMNS = 64  # of a TMA box: one row of a WGMMA operand in shared memory

_UINT16, _NOT_INTERLEAVED, _SWIZZLE_128, _PROMOTE_128, _FILL_ZEROS = 1, 0, 3, 2, 0
_PDL = ctypes.create_string_buffer(struct.pack("qi", 6, 1), 72)  # programmatic stream serialization: allowed
_LAUNCH = struct.Struct("7IPPI4x")  # grid, block, shared bytes, stream, attributes and their count


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


@cache
def _has_pdl() -> bool:
    """Older drivers cannot capture PDL in a CUDA graph."""
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return version.value >= 12030


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        from cupy.cuda.driver import CUDADriverError

        raise CUDADriverError(status)


@lru_cache(maxsize=1024)  # torch's allocator hands out the same few addresses again
def tensor_map(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    """Describes 16-bit [items, rows, columns] to TMA, which then moves boxes of `box_rows` × BOX_COLUMNS.

    Columns are adjacent; the address and the other strides come to multiples of 16 bytes.
    """
    memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(memory) + -ctypes.addressof(memory) % TENSOR_MAP_BYTES
    _call(
        "cuTensorMapEncodeTiled", ctypes.c_void_p(aligned), _UINT16, 3, ctypes.c_void_p(address),
        struct.pack("3Q", *shape[::-1]), struct.pack("2Q", 2 * strides[1], 2 * strides[0]),
        struct.pack("3I", BOX_COLUMNS, box_rows, 1), struct.pack("3I", 1, 1, 1),
        _NOT_INTERLEAVED, _SWIZZLE_128, _PROMOTE_128, _FILL_ZEROS,
    )  # fmt: skip
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)


def launch(kernel: int, blocks: int, threads: int, shared_bytes: int, stream: int, params: bytes, pdl: bool) -> None:
    attributes = int(pdl and _has_pdl())
    settings = _LAUNCH.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ctypes.addressof(_PDL), attributes)
    _call("cuLaunchKernelEx", settings, ctypes.c_void_p(kernel), ctypes.byref(ctypes.c_char_p(params)), None)
