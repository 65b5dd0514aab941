"""Launches Triton kernels from code that must cost the host little."""

from collections.abc import Hashable
from typing import Any

from kernelproof.gpu.streams import Stream

_NO_HOOKS = None, None, None


class Launcher:
    """A kernel with its compile-time arguments, which come last in its signature.

    Triton works out on every call which binary the arguments need, and that takes longer than the launch. Here the
    caller says, with a `variant` that must differ whenever an argument's type or alignment does.

    carveout: the percentage of shared memory to prefer over L1. By default the driver chooses.
    """

    def __init__(self, kernel: Any, *constants: object, carveout: int | None = None, **options: object) -> None:
        self._kernel, self._constants, self._carveout, self._options = kernel, constants, carveout, options
        self._binaries: dict[Hashable, Any] = {}

    def __call__(self, variant: Hashable, programs: int, stream: Stream, *arguments: object) -> None:
        if (binary := self._binaries.get(variant)) is not None:
            binary.run(
                programs, 1, 1, stream.handle, binary.function, binary.packed_metadata, *_NO_HOOKS, *arguments,
                *self._constants,
            )  # fmt: skip
            return
        with stream.as_current():  # Triton's interpreter has no binary, and always comes this way
            binary = self._binaries[variant] = self._kernel[(programs,)](*arguments, *self._constants, **self._options)
        if binary is not None and self._carveout is not None:
            stream.set_carveout(binary.function, self._carveout)
