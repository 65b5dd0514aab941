"""Checks the indices on the GPU, so that the host waits for one tiny kernel and not for the product."""

import ctypes
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.triton_launch import Launcher
from kernelproof.lce.kernels.indices import flag_out_of_range

CHECKED_AT_ONCE = 1024

_check = Launcher(flag_out_of_range, CHECKED_AT_ONCE)
# A thread reads one verdict before it asks for the next, so one flag serves all its streams.
_thread = threading.local()


def start_check(indices: Tensor, users: int, stream: Stream) -> Callable[[], bool]:
    """Queues the check. Calling the result waits for it alone, and says whether an index may be out of range.

    A check that was abandoned can raise a later one's flag, but never lower it.
    """
    if not hasattr(_thread, "flag"):
        _thread.memory = stream.pinned(1, torch.int32)
        _thread.flag = ctypes.c_int32.from_address(_thread.memory.data_ptr())
    flag, count = _thread.flag, indices.shape[0]
    flag.value = 0
    programs = ceil_div(count, CHECKED_AT_ONCE)
    _check((stream.device, indices.dtype), programs, stream, indices, count, users, _thread.memory)
    checked = stream.record_event()

    def verdict() -> bool:
        checked.synchronize()
        return flag.value != 0

    return verdict
