"""A tokenizer's GPU tables: whether they still match its backend, and when to build them again."""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import tokenizers
import torch

from kernelproof._utils import torch_internals
from kernelproof.bpe.accelerated import backends
from kernelproof.bpe.accelerated.backends import Backend, Version
from kernelproof.bpe.accelerated.encodings import FrozenBackend
from kernelproof.bpe.cuda.encoder import GpuEncoder
from kernelproof.bpe.vocab import loading
from kernelproof.gpu.device import GpuUnusableError, resolve_device

Result = TypeVar("Result")

LEAST_PATIENCE = 2.0  # seconds: about what a build takes that the disk cache cannot help
_FORKED = "this process was forked after CUDA had started"
_FULL = "the GPU had no room for its tables: accelerate() will try again"
_OUT_OF_DATE = "the tokenizer was changed or unpickled: more long inputs, or accelerate(), will build its tables"


class Acceleration(NamedTuple):
    device: torch.device | None
    reason: str | None
    gpu_calls: int


class Gpu:
    """One vocabulary on one GPU. It never changes, so copies of a tokenizer share it."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        if not isinstance(backend.model, tokenizers.models.BPE):
            raise ValueError(f"it uses the model {type(backend.model).__name__}, which is not supported")
        if NotImplemented in (backends.state_of(backend.normalizer), backends.state_of(backend.pre_tokenizer)):
            raise ValueError("its normalizer or pre-tokenizer is written in Python")
        description, added = backends.description(backend), backend.get_added_tokens_decoder()
        self.device, self.on_own_stream = device, own_stream(device)
        self.frozen = FrozenBackend(description)
        self.special_tokens = frozenset(token.content for token in added.values() if token.special)
        self.plain_ids = [id_ for id_, token in added.items() if not token.special]
        self.stripping_ids = frozenset(id_ for id_, token in added.items() if token.lstrip or token.rstrip)
        with self.on_own_stream():
            self.encoder = GpuEncoder(loading.from_backend(description), device)
            self.encoder.encode_rows(["Compile", "the kernels"], self.special_tokens, ())  # so that no call waits


def own_stream(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Texts and results are on the host, so a call need not wait behind the model's work on the current stream."""
    return partial(torch.cuda.stream, torch.cuda.Stream(device, priority=-1))


def find_gpu(asked: str | None) -> torch.device | str:
    """The device, or the reason why there is none."""
    try:
        device = resolve_device(asked)
    except (GpuUnusableError, ValueError) as error:
        warnings.warn(f"The tokenizer stays on the CPU. {error}", stacklevel=1)
        return str(error)
    return device if device.type == "cuda" else "the CPU was asked for" if asked else "there is no GPU"


class _Built(NamedTuple):
    version: Version
    gpu: Gpu | str  # or the reason why this version has none


class Accelerator:
    def __init__(self, asked: str | None) -> None:
        self.asked = asked
        self._device: torch.device | str | None = None  # as `find_gpu` gives it, at the first build
        self._built: _Built | None = None
        self._building = threading.Lock()
        self._patience, self._seconds_lost = LEAST_PATIENCE, 0.0
        self._gpu_calls = 0

    def status(self, backend: Backend) -> Acceleration:
        gpu = self._current(backend)
        if isinstance(gpu, Gpu):
            return Acceleration(gpu.device, None, self._gpu_calls)
        return Acceleration(None, gpu, self._gpu_calls)

    def run(self, backend: Backend, on_gpu: Callable[[Gpu], Result | None], on_cpu: Callable[[], Result]) -> Result:
        """`on_gpu` returns None for what it cannot do.

        Tables that are out of date are built again once the CPU has spent as long on their work as a build takes. So
        a short job never waits for one, and a loop of changes at worst takes about twice the time.
        """
        gpu = self._current(backend)
        if gpu is _OUT_OF_DATE and self._has_waited() and not self._building.locked():
            self.update(backend)
            gpu = self._current(backend)
        if isinstance(gpu, Gpu):
            with suppress(torch.OutOfMemoryError):
                if (result := on_gpu(gpu)) is not None:
                    self._gpu_calls += 1
                    return result
        start = time.perf_counter()
        result = on_cpu()
        if gpu is _OUT_OF_DATE:
            self._seconds_lost += time.perf_counter() - start
        return result

    def update(self, backend: Backend) -> None:
        if self._current(backend) not in (_OUT_OF_DATE, _FULL):
            return
        with self._building:
            start, self._seconds_lost = time.perf_counter(), 0.0
            self._device = self._device or find_gpu(self.asked)
            if isinstance(self._device, str):
                return
            version = Version(backend)
            try:
                self._built = _Built(version, Gpu(backend, self._device))
            except ValueError as error:
                self._built = _Built(version, str(error))
            except RuntimeError as error:  # no room for a context or a kernel is not torch's OutOfMemoryError
                if "out of memory" not in str(error):
                    raise
                self._built = _Built(version, _FULL)
            self._patience = max(LEAST_PATIENCE, time.perf_counter() - start)

    def share(self, source: "Accelerator", original: Backend, its_copy: Backend) -> None:
        self._device, self._patience, built = source._device, source._patience, source._built
        is_current = built and source._current(original) is built.gpu
        if built and is_current and (version := Version(its_copy)).matches(built.version):
            self._built = _Built(version, built.gpu)

    def _has_waited(self) -> bool:
        return self._seconds_lost >= self._patience

    def _current(self, backend: Backend) -> Gpu | str:
        if isinstance(self._device, str):
            return self._device
        if torch_internals.is_in_bad_fork():  # before any lock, which a thread of the parent may have held
            return _FORKED
        built = self._built
        return built.gpu if built and built.version.is_current(backend) else _OUT_OF_DATE
