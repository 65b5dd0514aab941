"""The calls of the CUDA driver that CuPy does not wrap: TMA's tensor maps, and programmatic dependent launch (PDL)."""

import ctypes
import os
from functools import cache, lru_cache
from typing import Any

TENSOR_MAP_BYTES = 128
BOX_COLUMNS = 64  # of a TMA box: one row of a WGMMA operand in shared memory
_MEMORY_CLOCK_RATE, _MEMORY_BUS_WIDTH = 36, 37  # of CUdevice_attribute


@cache
def library() -> ctypes.CDLL:
    """For asking about a GPU where no CUDA package may be installed."""
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


@cache
def memory_bandwidth(index: int) -> float:
    """Bytes per second, from the memory clock and the bus width that the driver reports. Zero if it reports none."""
    driver, card, kilohertz, bits = library(), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(card), index):
        driver.cuDeviceGetAttribute(ctypes.byref(kilohertz), _MEMORY_CLOCK_RATE, card)
        driver.cuDeviceGetAttribute(ctypes.byref(bits), _MEMORY_BUS_WIDTH, card)
    return 2e3 * kilohertz.value * bits.value / 8  # two transfers per cycle


@cache
def _api() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        from cupy.cuda.driver import CUDADriverError

        raise CUDADriverError(int(status))
    return result


@lru_cache(maxsize=1024)  # torch's allocator hands out the same few addresses again
def tensor_map(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    """Describes 16-bit [items, rows, columns] to TMA, which then moves boxes of `box_rows` × BOX_COLUMNS.

    Columns are adjacent; the address and the other strides come to multiples of 16 bytes.
    """
    api = _api()
    answer = api.cuTensorMapEncodeTiled(
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        3,
        address,
        [api.cuuint64_t(size) for size in shape[::-1]],
        [api.cuuint64_t(2 * stride) for stride in (strides[1], strides[0])],
        [api.cuuint32_t(size) for size in (BOX_COLUMNS, box_rows, 1)],
        [api.cuuint32_t(1)] * 3,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(*answer).getPtr(), TENSOR_MAP_BYTES)


@lru_cache(maxsize=1024)  # so that a launch builds no objects
def _launch_config(
    kernel: int, blocks: int, threads: int, shared_bytes: int, stream: int, pdl: bool
) -> tuple[Any, Any]:
    api = _api()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, api.CUstream(stream)
    if pdl and _checked(*api.cuDriverGetVersion()) >= 12030:  # older drivers cannot capture PDL in a CUDA graph
        attribute = api.CUlaunchAttribute()
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config, api.CUfunction(kernel)


def launch(kernel: int, blocks: int, threads: int, shared_bytes: int, stream: int, params: bytes, pdl: bool) -> None:
    config, function = _launch_config(kernel, blocks, threads, shared_bytes, stream, pdl)
    pointer = ctypes.c_char_p(params)
    _checked(*_api().cuLaunchKernelEx(config, function, ctypes.addressof(pointer), 0))
