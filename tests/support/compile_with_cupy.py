"""Compiles as `gpu.jit` does on a card, so CuPy must find NVRTC, the CUDA headers and CUB. That needs no driver.

The arguments are the architectures. Only CuPy's questions to the card, and its loading of the binary, are replaced.
"""

import os
import sys
import tempfile
from types import SimpleNamespace

import torch  # noqa: F401  # as in any program of ours, it loads its CUDA libraries first
from cuda import pathfinder
from cupy._core import raw
from cupy.cuda import compiler
from host_stream import kernel_names

from kernelproof.gpu import jit
from kernelproof.lce.cuda import hopper
from kernelproof.studies.gputok.design import rebuild
from kernelproof.studies.gputok.design.released import SEQUENCE_BYTES


class Module(compiler.function.Module):
    def _set_mapping(self, mapping):
        pass

    def load(self, binary):
        self.binary = binary


def check(program, binary):
    names = kernel_names(program)
    assert names and all(f".text.{name}".encode() in binary for name in names), program.path


compiler.function = SimpleNamespace(Module=Module)
compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__
raw._get_raw_module = raw._get_raw_module.__wrapped__
with_cub = rebuild.kernels_for(SEQUENCE_BYTES)  # no other program includes a header that is not ours

with tempfile.TemporaryDirectory() as os.environ["CUPY_CACHE_DIR"]:
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    for architecture in sys.argv[1:]:
        compiler._get_arch = lambda chosen=architecture: chosen
        check(with_cub, jit._module.__wrapped__(with_cub, 0).module.binary)
    options = jit.COMPILE_OPTIONS + hopper.TILING.options
    check(hopper.TILING, jit.cached_cubin(hopper.TILING.source(), options).read_bytes())

# A toolkit on this machine would hide that the environment lacks them.
found = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path, pathfinder.find_nvidia_header_directory("cudart")
assert all(path.startswith(sys.prefix) for path in found), found
