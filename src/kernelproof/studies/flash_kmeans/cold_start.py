"""One library's first calls, timed in a `Worker` that has compiled nothing.

Loading this module imports only torch and the reference, so that each library pays for its own imports.
"""

import inspect
import io
import linecache
import pickle
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelproof.studies.flash_kmeans.reference import LabelCheck

IMPORT, FIRST, OTHER_N, FIT = "import", "first assignment", "assignment at another N", "first fit"

_inputs: list[Any] = []  # from `prepare`, for `first_calls`


class Calls(NamedTuple):
    assign: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    fit: Callable[[torch.Tensor, torch.Tensor], object] | None
    tuner: Any = None  # x: Triton's autotuner, if `assign` runs it
    heuristic: Any = None  # x, c: the configuration that it would take without that


def import_ours() -> Calls:
    from kernelproof.kmeans import KMeans, assign

    return Calls(
        lambda x, c: assign(x, c, device=x.device),
        lambda x, c: KMeans(c.shape[1], c, max_iter=3, tol=None, device=x.device, prune=False).fit(x),
    )


def import_flash_kmeans(
    autotune: bool = False, most_configs: int | None = None, adapt: Callable[[Any], None] | None = None
) -> Calls:
    """`adapt` gets its module for the assignment, before any call."""
    assignment = import_module("flash_kmeans.assign_euclid_triton")
    if adapt:
        adapt(assignment)
    fit = import_module("flash_kmeans.kmeans_triton_impl").batch_kmeans_Euclid

    def tuner(x: torch.Tensor) -> Any:
        found = getattr(assignment, f"_euclid_assign_kernel{_variant(assignment, x)}_autotuned")
        if most_configs:
            found.configs = sorted(found.configs, key=_likeliest_first)[:most_configs]
        return found

    return Calls(
        lambda x, c: assignment.euclid_assign_triton(x, c, x.square().sum(2), use_heuristic=not autotune),
        lambda x, c: fit(x, c.shape[1], 3, -1.0, c),
        tuner if autotune else None,
        lambda x, c: heuristic_config(assignment, x, c),
    )


def heuristic_config(assignment: Any, x: torch.Tensor, c: torch.Tensor) -> dict[str, int]:
    """What the release's module would launch."""
    heuristic = getattr(assignment, f"_heuristic_euclid_config{_variant(assignment, x)}")
    return heuristic(x.shape[1], *c.shape[1:], device=x.device, dtype=x.dtype)


def _likeliest_first(config: Any) -> tuple[int, ...]:
    """Large tiles that still fit every card, and compile in seconds without tensor cores."""
    sides = config.kwargs
    usual = config.num_stages == 2 and sides.get("BLOCK_K") == 64
    return sides.get("BLOCK_D", 0), config.num_warps, not usual, -sides["BLOCK_N"]


def _variant(assignment: Any, x: torch.Tensor) -> str:
    """Wide points, and cards that the release does not know, get another kernel."""
    return "_split_d" if assignment._need_split_d(x.shape[2], x.dtype, x.device) else ""


def packed(functions: Mapping[str, Callable[..., Any]]) -> bytes:
    """A reader's functions, for `import_functions`. A Triton kernel travels as its source, with nothing compiled."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if type(item).__name__ not in ("JITFunction", "InterpretedFunction"):
                return super().reducer_override(item)
            return _kernel, (item.fn, inspect.findsource(item.fn)[0])

    Pickler(stream := io.BytesIO()).dump(functions)
    return stream.getvalue()


def import_functions(functions: bytes) -> Calls:
    """Unpacking them imports what they use."""
    own = pickle.loads(functions)
    return Calls(
        lambda x, c: own["assign"](x[0], c[0])[None], own.get("fit") and (lambda x, c: own["fit"](x[0], c[0], 3))
    )


def prepare(
    n: int, k: int, d: int, dtype: torch.dtype, device: torch.device, seed: int, saved: Path | None = None
) -> None:
    """The untimed part. Without `saved` points, it makes those of a Gaussian `Case`, whose module imports the lab."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if saved:
        x, start = torch.load(saved, device, weights_only=True)
    else:
        generator = torch.Generator(device).manual_seed(seed)
        x = start = torch.randn((1, n, d), dtype=dtype, generator=generator, device=device)
    parts = start[:, :k], x[:, : max(k, n * 3 // 4)]
    c, fewer = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    _inputs[:] = x, c, fewer, LabelCheck(x, c)
    synchronize(device)


def first_calls(cold_import: Callable[[], Calls]) -> dict[str, Any]:
    x, c, fewer, check = _inputs
    seconds = {}

    def timed(step: str, call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments)
        synchronize(x.device)
        seconds[step] = time.perf_counter() - began
        return result

    assign, fit, tuner, heuristic = timed(IMPORT, cold_import)
    tuner, untuned = (tuner(x), heuristic(x, c)) if tuner else (None, None)
    labels = timed(FIRST, assign, x, c)
    report = {"seconds": seconds, "checked": check.checked, "wrong": check.wrong(labels)}
    if tuner:  # another N would repeat the whole search
        best = tuner.best_config
        config = {**best.kwargs, "num_warps": best.num_warps, "num_stages": best.num_stages}
        return report | {"config": config, "configs": len(tuner.configs), "same_config": int(config == untuned)}
    timed(OTHER_N, assign, fewer, c)
    if fit:
        timed(FIT, fit, x, c)
    return report | {"beyond_rounding": check.beyond_rounding(labels)}  # last, as it loads more of torch's kernels


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _kernel(function: Any, source: list[str]) -> Any:
    """Triton reads a kernel's source, and a notebook's cell is in no file."""
    file = function.__code__.co_filename
    linecache.cache[file] = 0, None, source, file
    return import_module("triton").jit(function)
