"""One library's first calls, timed in a process that has compiled nothing. `first_result` runs this module.

It takes a `Job` as JSON, gets torch and its data ready, prints a line, waits for a line, and prints its report as JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch

from kernelproof.studies.flash_kmeans import oracle, workloads

IMPORT, FIRST, OTHER_N, FIT = "import", "first assignment", "assignment at another N", "first fit"
READY = "ready"
Calls = tuple[Callable[..., torch.Tensor], Callable[..., object]]  # assign(x, c) and fit(x, c)


class Job(NamedTuple):
    library: str  # "kernelproof", "heuristic" or "autotuned"
    shape: tuple[int, ...]
    dtype: str
    device: str
    seed: int
    most_configs: int | None = None  # cuts the autotuner's search short


def main(job: Job) -> None:
    device = torch.device(job.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    x, c = workloads.generate(workloads.Case(workloads.Shape(*job.shape), job.dtype), device, job.seed)
    fewer = x[:, : max(c.shape[1], x.shape[1] * 3 // 4)].clone(memory_format=torch.contiguous_format)
    check = oracle.LabelCheck(x, c)
    report: dict[str, Any] = {"seconds": {}}

    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    def timed(step: str, call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments)
        wait()
        report["seconds"][step] = time.perf_counter() - began
        return result

    wait()
    print(READY, flush=True)
    if not sys.stdin.readline():  # the notebook has gone
        return
    assign, fit = timed(IMPORT, _ours if job.library == "kernelproof" else _release, job)
    report |= {"wrong": check.wrong(timed(FIRST, assign, x, c)), "checked": check.checked}
    if job.library == "autotuned":  # another N would repeat the whole search
        tuner = _tuner()
        best = tuner.best_config
        report["config"] = {**best.kwargs, "num_warps": best.num_warps, "num_stages": best.num_stages}
        report["configs"] = len(tuner.configs)
    else:
        timed(OTHER_N, assign, fewer, c)
        timed(FIT, fit, x, c)
    print(json.dumps(report), flush=True)


def _ours(job: Job) -> Calls:
    from kernelproof.kmeans import KMeans, assign

    return (
        lambda x, c: assign(x, c, device=x.device),
        lambda x, c: KMeans(c.shape[1], c, max_iter=3, tol=None, device=x.device).fit(x),
    )


def _release(job: Job) -> Calls:
    assign = import_module("flash_kmeans.assign_euclid_triton").euclid_assign_triton
    fit = import_module("flash_kmeans.kmeans_triton_impl").batch_kmeans_Euclid
    if job.most_configs:
        _tuner().configs = _tuner().configs[-job.most_configs :]
    return (
        lambda x, c: assign(x, c, x.square().sum(2), use_heuristic=job.library == "heuristic"),
        lambda x, c: fit(x, c.shape[1], 3, -1.0, c),
    )


def _tuner() -> Any:
    return import_module("flash_kmeans.assign_euclid_triton")._euclid_assign_kernel_autotuned


if __name__ == "__main__":
    main(Job(*json.loads(sys.argv[1])))
