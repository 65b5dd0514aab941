"""CUDA C++ compiled at first use, through CuPy and NVRTC."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kernelproof._utils.io import atomic_write

COMPILE_OPTIONS = ("--std=c++17", "--generate-line-info")
HOPPER_ONLY = "-arch=sm_90a"
SHARED_LIMIT = 227 * 1024  # bytes for a block of such a program
_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')


class CompileError(RuntimeError):
    pass


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True, eq=False)
class Program:
    """A `.cu` file, with the constants that it shares with its Python launcher."""

    path: Path
    constants: Mapping[str, int | str]
    options: tuple[str, ...] = ()  # for the compiler, beyond COMPILE_OPTIONS

    def source(self) -> str:
        """One self-contained text. CuPy keys its disk cache on it, so an edited header is never stale."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.constants.items())
        return defines + _with_headers(self.path.resolve(), set())


def _with_headers(path: Path, seen: set[Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if include := _LOCAL_INCLUDE.match(line):
            lines += [_with_headers((path.parent / include[1]).resolve(), seen), f'#line {number + 1} "{path.name}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines) + "\n"


@cache
def _module(program: Program, device_index: int) -> Any:
    import cupy

    options = COMPILE_OPTIONS + program.options
    if HOPPER_ONLY in options:
        return cupy.RawModule(path=str(cached_cubin(program.source(), options)))
    return cupy.RawModule(code=program.source(), options=options)


@cache
def load_kernel(program: Program, name: str, device_index: int, shared_limit: int = 0) -> Any:
    function = _module(program, device_index).get_function(name)
    if shared_limit:
        function.max_dynamic_shared_size_bytes = shared_limit - function.shared_size_bytes
    return function.kernel


@cache
def compile_error(program: Program, device_index: int) -> str | None:
    try:
        _module(program, device_index)
    except CompileError as error:
        return str(error)
    return None


def cached_cubin(source: str, options: tuple[str, ...]) -> Path:
    """For a target that CuPy cannot name, such as sm_90a: it always adds its own, and NVRTC 12 refuses two."""
    from cupy.cuda import nvrtc

    folder = Path(os.getenv("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    key = hashlib.sha256(repr((nvrtc.getVersion(), options, source)).encode()).hexdigest()
    cubin = folder / f"kernelproof-{key}.cubin"
    if not cubin.exists():
        folder.mkdir(parents=True, exist_ok=True)
        binary = _compile(source, options)
        with atomic_write(cubin) as file:
            file.write(binary)
    return cubin


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise CompileError(nvrtc.getProgramLog(program) or str(error)) from None
    finally:
        nvrtc.destroyProgram(program)
