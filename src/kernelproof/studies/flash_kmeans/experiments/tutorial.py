"""Checks and times the kernels that a reader edits in 03_build_kmeans."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelproof.lab import Mismatch, Row, Run, Suite, display, milliseconds
from kernelproof.studies.flash_kmeans import cards
from kernelproof.studies.flash_kmeans.experiments.assignment import Assign
from kernelproof.studies.flash_kmeans.experiments.common import OnDevice
from kernelproof.studies.flash_kmeans.experiments.update import EVEN, HALF, NEAREST, Labelled, Update
from kernelproof.studies.flash_kmeans.parameters import Setup, Tile
from kernelproof.studies.flash_kmeans.providers import AtomicScatter, Call, FlashKMeans, KMeansProvider, Ours, Yours
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, KI, Case, Shape

# Every tile overhangs these. The first has more centroids than any tile, and the second is wider than a slice.
AWKWARD = Shape(301, 277, 24), Shape(70, 3, 150)
INTERPRETED = Shape(512, 128, 32)
MOST_INTERPRETED = Shape(64 * KI, 256, 128)
WITHOUT_TENSOR_CORES = {"BLOCK_D": 16, "num_warps": 8}  # a slice then goes through registers, as fp32
GUARD = 2**17  # values on each side of a tensor: more than a tile can overhang


def set_up(run: Run) -> Setup:
    setup = Setup(run, run.pick(cpu=INTERPRETED, quick=ASSIGN._replace(k=KI), full=ASSIGN))
    if not run.on_gpu and setup.dtype == "bf16":
        raise ValueError("dtype: Triton's interpreter cannot multiply bf16, so that needs a GPU")
    shape, most = setup.case.shape, MOST_INTERPRETED
    if not run.on_gpu and (shape.n > most.n or shape.operations > most.operations):
        raise ValueError(f"shape: Triton's interpreter is slow, so without a GPU the limit is {most}, got {shape}")
    setup.case = setup.sizes(setup.case, _most_bytes)[0]
    run.depart(setup.case.shrunk)
    return setup


def given_tile(tile: Tile | None, device: torch.device) -> dict[str, int]:
    """What replaces the notebook's own launch settings: those that the card needs, and then the reader's."""
    return (WITHOUT_TENSOR_CORES if cards.lacks_tensor_cores(device) else {}) | (tile.config() if tile else {})


def time_assignments(suite: Suite, case: Case) -> None:
    """Every assignment so far, interleaved, in place of the earlier times."""
    samples, checks = suite.measure(EditedAssign, [case], [Ours.name, FlashKMeans.name], **_timer(suite.run))
    table = _times(suite.run.add_table("samples", samples))
    if not suite.run.add_table("checks", checks).empty:
        table = table.merge(checks[["contender", "wrong", "checked"]].astype({"wrong": int}))
    display.table(table.rename(columns={"wrong": "labels unlike float64's", "checked": "rows checked"}))


def time_updates(suite: Suite, case: Case) -> None:
    """The same for the updates, on ordinary labels and with one hot cluster."""
    workloads = [Labelled.of(case, kind) for kind in (NEAREST, HALF)]
    names = [Ours.name, FlashKMeans.name, AtomicScatter.name]
    samples, _ = suite.measure(EditedUpdate, workloads, names, **_timer(suite.run))
    display.table(_times(suite.run.add_table("updates", samples)))


class EditedAssign(Assign):
    def check(self, provider: KMeansProvider, call: Call) -> Row:
        _check_awkward(Assign, [Case(shape, self.workload.dtype) for shape in AWKWARD], provider, self)
        return super().check(provider, call)


class EditedUpdate(Update):
    def check(self, provider: KMeansProvider, call: Call) -> Row:
        cases = [Labelled(shape._replace(k=min(shape.k, 19)), self.workload.dtype, labels=EVEN) for shape in AWKWARD]
        _check_awkward(Update, cases, provider, self)
        return super().check(provider, call)


class Guarded(TorchFunctionMode):
    """Moves each tensor that torch makes to the middle of a larger one.

    A kernel that lacks a mask then reads values that spoil its result, and writes where that is seen and harms nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = function(*args, **(kwargs or {})), [*args, *(kwargs or {}).values()]
        old = {each.untyped_storage().data_ptr() for each in given if isinstance(each, Tensor)}

        def moved(each: Any) -> Any:
            if not isinstance(each, Tensor) or not (each.numel() and each.is_contiguous()):
                return each
            if each.untyped_storage().data_ptr() in old:  # a view, or changed in place
                return each
            self._buffers.append(buffer := each.new_full((each.numel() + 2 * GUARD,), _filling(each)))
            return buffer[GUARD:-GUARD].view(each.shape).copy_(each)

        several = isinstance(result, tuple) and any(isinstance(each, Tensor) for each in result)
        return type(result)(list(map(moved, result))) if several else moved(result)

    def require_intact(self) -> None:
        for buffer in self._buffers:
            if (torch.cat([buffer[:GUARD], buffer[-GUARD:]]) != _filling(buffer)).any():
                raise Mismatch("it writes outside a tensor")


def _filling(like: Tensor) -> int:
    """As a label or a row's number it is in range, so nothing crashes."""
    return -1024 if like.is_floating_point() else 1


def _check_awkward(
    benchmark: Callable[..., OnDevice], cases: Sequence[Case], provider: KMeansProvider, like: OnDevice
) -> None:
    """Round sizes hide a missing mask."""
    for case in cases if isinstance(provider, Yours) else ():
        small = benchmark(case, like.device, like.seed)
        with Guarded() as guards:
            result = small.prepare(provider)()
        try:
            guards.require_intact()
            small.check(provider, lambda result=result: result)
        except Mismatch as error:
            raise Mismatch(f"at {case.shape}, {error}") from None


def _most_bytes(case: Case) -> int:
    """The distance matrix, the points with each function's copy, and room for the check and the timer."""
    return case.matrix_bytes + 4 * case.input_bytes + 2**30


def _timer(run: Run) -> dict[str, Any]:
    return {"flush_l2": True, "budget": 0.3} if run.on_gpu else {"samples": 2, "warmup": 0}


def _times(samples: pd.DataFrame) -> pd.DataFrame:
    return milliseconds(samples, "case")[["case", "contender", "median"]].rename(columns={"median": "ms"})
