"""Every kernel compiles with NVRTC for the supported cards. That needs no driver."""

import ctypes
import sysconfig
from pathlib import Path

import pytest
from host_stream import INCLUDE, kernel_names

from kernelproof.bpe import program
from kernelproof.gpu.cuda import COMPILE_OPTIONS, Program
from kernelproof.studies.gputok import design


@pytest.fixture(scope="module")
def nvrtc():
    found = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.*"))
    if not found:
        pytest.skip("needs NVRTC: install the nvrtc extra")
    for builtins in found[-1].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found[-1]))


def compile_to_cubin(nvrtc, source, options):
    handle, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(handle), source.encode(), b"kernels.cu", 0, None, None) == 0
    failed = nvrtc.nvrtcCompileProgram(
        handle, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    part = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{part}Size")(handle, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{part}")(handle, output)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(handle))
    assert not failed, output.value.decode()
    return output.raw


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("kernels", [program.KERNELS, design.KERNELS], ids=lambda kernels: kernels.path.name)
def test_compiles(nvrtc, kernels, architecture):
    # CUB comes with CuPy, which a machine without a GPU lacks, so its stand-in is used here too.
    cubin = compile_to_cubin(nvrtc, kernels.source(), [*COMPILE_OPTIONS, f"-arch={architecture}", f"-I{INCLUDE}"])
    names = kernel_names(kernels)
    assert names
    assert all(f".text.{name}".encode() in cubin for name in names)


def test_headers_are_inlined_once(tmp_path):
    (tmp_path / "shared.cuh").write_text("#pragma once\nint shared;\n")
    (tmp_path / "main.cu").write_text('#include "shared.cuh"\n#include "./shared.cuh"\nint size = SIZE;\n')
    source = Program(tmp_path / "main.cu", {"SIZE": 3}).source()
    assert [line for line in source.splitlines() if line and not line.startswith("#line")] == [
        "#define SIZE 3",
        "int shared;",
        "int size = SIZE;",
    ]
