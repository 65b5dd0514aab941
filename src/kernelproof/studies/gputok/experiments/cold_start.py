"""Seconds for what a process does only once. These run in a fresh interpreter, so they import inside."""

import time


def first_allocation(gpu: int) -> float:
    """The first CUDA calls also start the driver and make the context. A profile counts that."""
    from cupy.cuda import runtime

    began = time.perf_counter()
    runtime.setDevice(gpu)
    runtime.malloc(1 << 20)
    return time.perf_counter() - began


def first_result(method: str, vocabulary: str, device: str) -> float:
    began = time.perf_counter()
    from kernelproof import Tokenizer

    getattr(Tokenizer, method)(vocabulary, device)("hello", return_tensors="pt").input_ids.tolist()
    return time.perf_counter() - began
