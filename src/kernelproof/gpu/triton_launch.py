"""Launches Triton kernels from code that must cost the host little."""

from collections.abc import Hashable
from typing import Any

from kernelproof.gpu.streams import Stream

# `binary.run` is private and Gluon is experimental. tests/test_versions.py checks our use of both with each of these.
TESTED_TRITONS = ("3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0")
_NO_HOOKS = None, None, None


def untested_triton() -> str | None:
    """The installed Triton's version, unless it is one of TESTED_TRITONS."""
    import triton

    return None if triton.__version__ in TESTED_TRITONS else triton.__version__


class Launcher:
    """A kernel with its compile-time arguments, which come last in its signature.

    Triton works out on every call which binary the arguments need, and that takes longer than the launch. Here the
    caller says, with a `variant` that must differ whenever an argument's type or alignment does. With an untested
    Triton, every call takes the public launch instead.

    carveout: the percentage of shared memory to prefer over L1. By default the driver chooses.
    """

    def __init__(self, kernel: Any, *constants: object, carveout: int | None = None, **options: object) -> None:
        self._kernel, self._constants, self._carveout = kernel, constants, carveout
        self._options = {"enable_fp_fusion": True, **options}  # Triton 3.9 warns that this default is to change
        self._binaries: dict[Hashable, Any] = {}

    def __call__(self, variant: Hashable, programs: int, stream: Stream, *arguments: object) -> None:
        if (binary := self._binaries.get(variant)) is not None:
            binary.run(
                programs, 1, 1, stream.handle, binary.function, binary.packed_metadata, *_NO_HOOKS, *arguments,
                *self._constants,
            )  # fmt: skip
            return
        with stream.as_current():  # Triton's interpreter has no binary, and always comes this way
            binary = self._kernel[(programs,)](*arguments, *self._constants, **self._options)
        if binary is not None and self._carveout is not None:
            stream.set_carveout(binary.function, self._carveout)
        if not untested_triton():
            self._binaries[variant] = binary
