"""Seconds for what a process does only once. These run in a fresh interpreter, so they import inside."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

GREETING = "hello"

_RUNTIME_API, _ENTER = 2, 0  # CUPTI_CB_DOMAIN_RUNTIME_API and CUPTI_API_ENTER
_KINDS = {b"Malloc": "allocation", b"Free": "allocation", b"Memcpy": "copies"}  # the rest launch and wait


class _ApiCall(ctypes.Structure):
    """The head of CUpti_CallbackData."""

    _fields_ = (("site", ctypes.c_int), ("function", ctypes.c_char_p))


class ApiTimer:
    """Milliseconds inside CUDA's runtime by kind of call, from the callbacks that Nsight Systems' summary rests on."""

    def __init__(self, cupti: Any) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.POINTER(_ApiCall))
        self._callback, subscriber = signature(self._on_call), ctypes.c_void_p()
        self._entered, self._ms = 0.0, dict.fromkeys(["kernels", *_KINDS.values()], 0.0)
        status = cupti.cuptiSubscribe(ctypes.byref(subscriber), self._callback, None)
        if status := status or cupti.cuptiEnableDomain(1, subscriber, _RUNTIME_API):
            raise RuntimeError(f"CUPTI gave error {status}")

    def profile(self, work: Callable[[], object]) -> dict[str, float]:
        self._ms, began = dict.fromkeys(self._ms, 0.0), time.perf_counter()
        _result = work()
        return self._ms | {"seconds": time.perf_counter() - began}

    def _on_call(self, _data: object, _domain: int, _id: int, call: Any) -> None:
        now = time.perf_counter()
        if call.contents.site == _ENTER:
            self._entered = now
        else:
            kind = next((kind for word, kind in _KINDS.items() if word in call.contents.function), "kernels")
            self._ms[kind] += 1e3 * (now - self._entered)


def profile_release(settings: tuple[str, int, int], first: str, later: str) -> list[dict[str, float]]:
    """A row for loading the merges and one call of the baseline kernel, then one for each warm call of the other."""
    import torch  # loads CUPTI and the libraries that the module links to, but makes no context

    module = __import__("gputok_gpu")
    timer, made = ApiTimer(ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")), []

    def start() -> object:
        made.append(module.GpuTokenizer(*settings))
        return made[0].tokenize_batch_blockbpe_base([first])

    whole_process = timer.profile(start)
    return [whole_process, *[timer.profile(lambda: made[0].tokenize_batch([later])) for _ in range(8)][2:]]


def first_allocation(gpu: int) -> float:
    """The first CUDA calls also start the driver and make the context. A profile counts that."""
    from cupy.cuda import runtime

    began = time.perf_counter()
    runtime.setDevice(gpu)
    runtime.malloc(1 << 20)
    return time.perf_counter() - began


def first_result(method: str, vocabulary: str, device: str) -> tuple[float, list[int]]:
    began = time.perf_counter()
    from kernelproof import Tokenizer

    tokenizer = getattr(Tokenizer, method)(vocabulary, device)
    (ids,) = tokenizer(GREETING, add_special_tokens=False, return_tensors="pt").input_ids.tolist()
    return time.perf_counter() - began, ids


def first_result_of_tokenizers(file: str) -> float:
    began = time.perf_counter()
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(file)  # named, so that freeing it is not timed
    tokenizer.encode(GREETING)
    return time.perf_counter() - began
