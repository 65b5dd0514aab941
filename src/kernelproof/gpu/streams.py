"""Kernel launches, copies, events and graphs on torch's memory and current stream."""

import ctypes
import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import torch

from kernelproof._utils import torch_internals
from kernelproof.gpu import driver
from kernelproof.gpu.card import card_of
from kernelproof.gpu.jit import Program, compile_error, load_kernel

MAX_ARGUMENTS = 32
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
_PREFERRED_CARVEOUT = 9  # CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT


@cache
def _recording_stream(device_index: int, thread: int) -> Any:
    """The default stream cannot be captured, and torch's others come from a pool that the caller may be using."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


@cache
def _second_stream(device_index: int, thread: int) -> tuple[Any, Any]:
    """With an event to fork and join by. Its high priority lets small kernels in between the blocks of a large one."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True, priority=-1), cupy.cuda.Event(disable_timing=True)


class _Arguments(threading.local):
    """The driver takes a kernel's arguments as an array of pointers. Filling it here halves the cost of a launch."""

    def __init__(self) -> None:
        self.values = (ctypes.c_int64 * MAX_ARGUMENTS)()
        first = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(first, first + 8 * MAX_ARGUMENTS, 8))
        self.address = ctypes.addressof(self.pointers)


class _Thread(threading.local):
    has_context = False


_arguments, _thread = _Arguments(), _Thread()


class Stream:
    """One of torch's CUDA streams. Addresses are plain integers, because a launch must cost microseconds."""

    def __init__(self, device: torch.device, handle: int) -> None:
        import cupy

        self.device = device
        self._index = device.index
        self.handle = handle
        self._cuda = cupy.cuda
        self._runtime = cupy.cuda.runtime
        self._stream = cupy.cuda.Stream.from_external(self)
        card = card_of(device)
        self.capability = card.capability
        self.multiprocessors = card.multiprocessors
        self.shared_limit = card.shared_limit
        self.shared_per_multiprocessor = card.shared_per_multiprocessor
        self.slow_float64 = card.slow_float64

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def selected(self) -> AbstractContextManager[Any]:
        """A context in which this stream's GPU is the calling thread's current one, as the other methods need."""
        if torch_internals.current_device() != self._index:
            return torch.cuda.device(self._index)
        # A new thread, such as autograd's, names the first GPU but has no CUDA context until it needs the runtime.
        # Memory from torch's cache does not need it, and the driver's calls fail without one.
        if not _thread.has_context:
            self._runtime.setDevice(self._index)
            _thread.has_context = True
        return nullcontext()

    def as_current(self) -> AbstractContextManager[Any]:
        """A context in which torch and Triton launch on this stream."""
        if current_stream(self.device) is self:
            return nullcontext()
        return torch.cuda.stream(torch.cuda.ExternalStream(self.handle, self.device))

    def launch(
        self, program: Program, name: str, blocks: int, threads: int, *arguments: int, shared_bytes: int = 0
    ) -> None:
        """Every parameter of the kernel is 64 bits wide: an address or an integer."""
        kernel = load_kernel(program, name, self._index, shared_bytes and self.shared_limit)
        struct.pack_into(f"{len(arguments)}q", _arguments.values, 0, *arguments)
        self._cuda.driver.launchKernel(
            kernel.ptr, blocks, 1, 1, threads, 1, 1, shared_bytes, self.handle, _arguments.address, 0
        )

    def launch_with_params(
        self, program: Program, name: str, blocks: int, threads: int, params: bytes, shared_bytes: int = 0,
        *, pdl: bool = False,
    ) -> None:  # fmt: skip
        """The kernel's one argument is a params struct. With `pdl`, it must call `grid_dependency_sync` itself."""
        kernel = load_kernel(program, name, self._index, shared_bytes and self.shared_limit)
        driver.launch(kernel.ptr, blocks, threads, shared_bytes, self.handle, params, pdl)

    def set_carveout(self, function: int, percent: int) -> None:
        self._cuda.driver.funcSetAttribute(function, _PREFERRED_CARVEOUT, percent)

    tensor_map = staticmethod(driver.tensor_map)

    def compile_error(self, program: Program) -> str | None:
        """Compiles a HOPPER_ONLY program if need be, and says what went wrong, if anything did."""
        return compile_error(program, self._index)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Records what `work` launches as a CUDA graph, without running it. Calling the result runs it on this stream.

        `work` must allocate nothing, and must have run once before, so that its kernels are loaded.
        """
        recorder = _recording_stream(self._index, threading.get_ident())
        with torch.cuda.stream(torch.cuda.ExternalStream(recorder.ptr, self.device)):
            recorder.begin_capture(self._runtime.streamCaptureModeRelaxed)
            try:
                work()
            finally:
                graph = recorder.end_capture()
        return lambda: graph.launch(self._stream)

    def empty(self, count: int | tuple[int, ...], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """From torch's caching allocator, which asks the driver only until it is warm."""
        return torch.empty(count, dtype=dtype, device=self.device)

    def pinned(self, count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Host memory that kernels and asynchronous copies can address."""
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def host_register(self, address: int, size: int) -> bool:
        """Makes host memory pinned where it lies, if the driver will."""
        try:
            self._runtime.hostRegister(address, size, _FOR_EVERY_GPU)
        except self._runtime.CUDARuntimeError:
            return False
        return True

    def host_unregister(self, address: int) -> None:
        with suppress(self._runtime.CUDARuntimeError):  # it may never have been locked
            self._runtime.hostUnregister(address)

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Stops torch reusing memory from another stream, should it be freed before this stream's work is done."""
        tensor.record_stream(torch.cuda.current_stream(self.device))

    def copy(self, target: int, source: int, size: int) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, self.handle)

    def zero(self, target: int, size: int) -> None:
        self._runtime.memsetAsync(target, 0, size, self.handle)

    def record_event(self) -> Any:
        """An event whose `synchronize()` waits for the work queued so far."""
        event = self._cuda.Event(disable_timing=True)
        event.record(self._stream)
        return event

    def wait_event(self, event: Any) -> None:
        """Makes this stream, but not the host, wait for another's event."""
        self._runtime.streamWaitEvent(self.handle, event.ptr)

    def is_capturing(self) -> bool:
        return self.handle != 0 and self._stream.is_capturing()  # the default stream cannot be, and must not be asked

    def fork(self) -> "Stream":
        """A second stream, whose work follows what is queued here so far. `join` it before freeing what it uses."""
        second, event = _second_stream(self._index, threading.get_ident())
        self._runtime.eventRecord(event.ptr, self.handle)
        self._runtime.streamWaitEvent(second.ptr, event.ptr)
        return _stream(self.device, second.ptr)

    def join(self) -> None:
        """Makes this stream, but not the host, wait for the forked one."""
        second, event = _second_stream(self._index, threading.get_ident())
        self._runtime.eventRecord(event.ptr, second.ptr)
        self._runtime.streamWaitEvent(self.handle, event.ptr)

    def synchronize(self) -> None:
        self._runtime.streamSynchronize(self.handle)


_stream = cache(Stream)


def current_stream(device: torch.device) -> Stream:
    # The raw handle, as Triton reads it: torch.cuda.current_stream builds an object and costs more than a launch.
    return _stream(device, torch_internals.current_raw_stream(device.index))
