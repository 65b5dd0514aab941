"""Makes launchers compile their Triton kernels for a chosen card and run nothing. That needs no driver.

It changes Triton for the whole process, which must have started without TRITON_INTERPRET.
"""

import triton
from host_stream import HostStream
from triton.backends.compiler import GPUTarget

from kernelproof.gpu import streams

SHARED_LIMITS = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class Card(HostStream):
    """Stands in for Triton's driver and for the project's stream."""

    def __init__(self, architecture):
        super().__init__()
        self.architecture = architecture
        self.capability = divmod(architecture, 10)
        self.shared_limit = SHARED_LIMITS[architecture]
        self.compiled = {}  # Triton's kernels by hash
        self.programs = set()

    def get_current_device(self):
        return self.architecture  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def launch(self, program, name, blocks, threads, *arguments, shared_bytes=0):
        assert shared_bytes <= self.shared_limit, name
        self.programs.add(program)

    def compile(self, function, *arguments, **options):
        kernel = function.warmup(*arguments, grid=(1,), **options)
        assert kernel.metadata.shared <= self.shared_limit, kernel.name
        self.compiled[kernel.hash] = kernel


def pretend(architecture):
    card = Card(architecture)
    triton.runtime.driver.set_active(card)
    streams.current_stream = lambda device: card
    triton.JITFunction.__getitem__ = lambda function, grid: (
        lambda *args, **kwargs: card.compile(function, *args, **kwargs)
    )
    return card
