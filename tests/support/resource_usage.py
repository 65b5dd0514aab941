"""Compiles CUDA C++ with NVRTC, which needs no driver, and reads what its kernels and Triton's need of a card."""

import ctypes
import functools
import hashlib
import json
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from card_limits import THREADS_PER_BLOCK, DoesNotFit, Usage
from host_stream import INCLUDE

from kernelproof._utils.io import atomic_write
from kernelproof.gpu.jit import COMPILE_OPTIONS, HOPPER_ONLY, CompileError

BUILDS = Path(__file__).parents[2] / ".pytest_cache" / "nvrtc-builds"


@functools.cache
def nvrtc():
    """None without the nvrtc extra."""
    found = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.*"))
    if not found:
        return None
    for builtins in found[-1].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found[-1]))


def ptx_and_log(source, architecture, options=()):
    """Kept by content, so that parallel workers and later runs share the work."""
    if HOPPER_ONLY not in options:
        options = (*options, f"-arch=sm_{architecture}", "-ftz=true")  # as CuPy adds them
    elif architecture != 90:
        raise DoesNotFit(f"a program for sm_90a cannot run on sm_{architecture}")
    options, major, minor = [*COMPILE_OPTIONS, *options, "-Xptxas=--verbose"], ctypes.c_int(), ctypes.c_int()
    names = [option.lstrip("-").partition("=")[0] for option in options if not option.startswith(("-X", "-D", "-I"))]
    assert len(set(names)) == len(names), f"NVRTC 12 refuses an option twice: {options}"
    nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    headers = [path.read_text(encoding="utf-8") for path in sorted(INCLUDE.rglob("*.cuh"))]
    kept = BUILDS / hashlib.sha256(repr((major.value, minor.value, options, headers, source)).encode()).hexdigest()
    if not kept.exists():
        # CUB comes with CuPy, which a machine without a GPU lacks, so its stand-in is used here too.
        built = _compile(source, [*options, f"-I{INCLUDE}"])
        BUILDS.mkdir(parents=True, exist_ok=True)
        with atomic_write(kept) as file:
            file.write(json.dumps(built).encode())
    return json.loads(kept.read_bytes())


def _compile(source, options):
    library, handle, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    assert library.nvrtcCreateProgram(ctypes.byref(handle), source.encode(), b"kernels.cu", 0, None, None) == 0
    failed = library.nvrtcCompileProgram(
        handle, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )

    def read(part):
        getattr(library, f"nvrtcGet{part}Size")(handle, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{part}")(handle, output)
        return output.value.decode()

    log, ptx = read("ProgramLog"), None if failed else read("PTX")
    library.nvrtcDestroyProgram(ctypes.byref(handle))
    if failed:
        raise CompileError(log)
    return ptx, log


def cuda_usage(source, architecture, options=()):
    """By kernel name, from ptxas' report and the PTX's launch bounds."""
    ptx, log = ptx_and_log(source, architecture, options)
    assert "serialized" not in log, log  # how ptxas says that the matrix instructions will not overlap
    directives = dict(re.findall(r"\.entry (\w+)\(([^{]*)\{", ptx))
    return {
        name: Usage(
            name,
            _number(r"Used (\d+) registers", report),
            max(map(int, re.findall(r"(\d+) bytes spill stores", report))),  # of the functions that it calls, too
            _number(r"(\d+) bytes smem", report, 0),
            _number(r"\.maxntid (\d+)", directives[name], THREADS_PER_BLOCK),
            _number(r"\.minnctapersm (\d+)", directives[name], 1),
        )
        for name, report in re.findall(r"(?s)Compiling entry function '(\w+)'(.*?)(?=Compiling entry|\Z)", log)
    }


def triton_usage(kernel):
    """A cached kernel comes without ptxas' report, so the whole stack counts as spills, as in Triton's `n_spills`."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = _number(r"REG:(\d+)", report), _number(r"STACK:(\d+)", report)
    return Usage(kernel.name, registers, stack, 0, tensor_memory=kernel.metadata.tmem_size or 0)


def _number(pattern, text, default=None):
    found = re.search(pattern, text)
    assert found or default is not None, text
    return int(found[1]) if found else default
