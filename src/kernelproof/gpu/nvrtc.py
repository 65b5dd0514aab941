"""Compiles for a target that CuPy cannot name, such as sm_90a: it always adds its own, and NVRTC 12 refuses two."""

import hashlib
import os
from pathlib import Path

from kernelproof.gpu.files import written_whole


class CompileError(RuntimeError):
    pass


def cached_cubin(source: str, options: tuple[str, ...]) -> Path:
    """The binary is kept beside CuPy's own, and appears there whole or not at all."""
    from cupy.cuda import nvrtc

    folder = Path(os.getenv("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    key = hashlib.sha256(repr((nvrtc.getVersion(), options, source)).encode()).hexdigest()
    cubin = folder / f"kernelproof-{key}.cubin"
    if not cubin.exists():
        folder.mkdir(parents=True, exist_ok=True)
        binary = _compile(source, options)
        with written_whole(cubin) as file:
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
