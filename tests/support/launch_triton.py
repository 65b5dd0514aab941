"""Takes our launches through this Triton's real launcher, C included, down to a stand-in for the CUDA driver.

The first argument is a scratch folder. With a second, "gluon", step 4 of Meta's design is launched too.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia

from kernelproof.gpu import streams, triton_launch

STREAM = 0x5EA0


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


class Launch(NamedTuple):
    function: int
    grid: list[int]
    block: list[int]
    shared_bytes: int
    stream: int
    params: list


launches, param_types, carveouts, public_calls = [], [], [], []


@ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def record(config, function, params):
    values = [kind.from_address(params[place]).value for place, kind in enumerate(param_types)]
    config = config.contents
    launches.append(Launch(function, list(config.grid), list(config.block), config.shared_bytes, config.stream, values))


def install_driver(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("stand_in_driver.c")
    headers = [f"-I{include}" for include in nvidia.include_dirs]
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers, source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder / "cache"))
    sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the functions that are called
    driver = nvidia.CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)


@triton.jit(do_not_specialize=["count"])
def scaled_sum(x_ptr, absent_ptr, out_ptr, count, scale, offset, SHAPE: tl.constexpr, DTYPE: tl.constexpr):
    places = tl.arange(0, SHAPE[0] * SHAPE[1])
    tl.store(out_ptr + offset, (tl.sum(tl.load(x_ptr + places, places < count)) * scale).to(DTYPE))


def launch_thrice():
    """The driver must get from each call what it gets from Triton's public launch. Gives how many went that way."""
    constants, options = ((4, 256), tl.float32), {"enable_fp_fusion": True, "num_warps": 8}
    launcher = triton_launch.Launcher(scaled_sum, *constants, carveout=25, num_warps=8)
    param_types[:] = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int32, ctypes.c_float, ctypes.c_int64
    public = 0
    for programs, count, scale, offset in (3, 100, 0.5, 2**40 + 1), (7, 1, -2.0, 2**41 + 3), (1, 64, 1.0, -(2**35) - 1):
        x, out = torch.empty(1024), torch.empty(1)
        public_calls.clear()
        launcher("any", programs, stream, x, None, out, count, scale, offset)
        public += len(public_calls)
        scaled_sum[(programs,)](x, None, out, count, scale, offset, *constants, **options)
        ours, tritons = launches[-2:]
        assert ours == tritons, (ours, tritons)
        assert (ours.grid, ours.block, ours.stream) == ([programs, 1, 1], [256, 1, 1], STREAM), ours
        assert ours.params == [x.data_ptr(), out.data_ptr(), count, scale, offset] and ours.shared_bytes, ours
    assert set(carveouts) == {(ours.function, 25)}
    carveouts.clear()
    return public


def launch_step_4():
    from kernelproof.studies.tlx import design
    from kernelproof.studies.tlx.design import persistent_kernel

    shapes = (433, 1184), (433, 872), (2, 1184, 256), (3, 872, 256)
    operands = [torch.zeros(shape, dtype=torch.float16) for shape in shapes]
    streams.current_stream = lambda device: stream
    param_types[:] = [ctypes.c_uint64]  # the stand-in's tensor map starts with its address
    persistent_kernel.launch(*operands, torch.zeros(3, dtype=torch.int32), *design.PERSISTENT_SETTINGS[0])
    launch = launches[-1]
    assert (launch.grid, launch.block) == ([stream.multiprocessors, 1, 1], [3 * 128, 1, 1]), launch
    assert launch.params == [operands[0].data_ptr()], launch


install_driver(Path(sys.argv[1]))
stream = SimpleNamespace(
    handle=STREAM, as_current=nullcontext, set_carveout=lambda *given: carveouts.append(given), multiprocessors=4
)
scaled_sum.add_pre_run_hook(lambda *_, **__: public_calls.append(None))

assert launch_thrice() == (1 if triton.__version__ in triton_launch.TESTED_TRITONS else 3)
if sys.argv[2:] == ["gluon"]:
    launch_step_4()
triton.__version__ = "4.0.0"
assert launch_thrice() == 3
