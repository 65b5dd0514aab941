"""Checks, counts and times the steps that a reader builds in a notebook's cells."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from kernelproof.lab import Run, Suite, display, milliseconds
from kernelproof.lab.bench import tidy
from kernelproof.studies import hardware
from kernelproof.studies.tlx import providers as p
from kernelproof.studies.tlx.design import NO_TENSOR_CORES
from kernelproof.studies.tlx.experiments import costs
from kernelproof.studies.tlx.experiments.compress import Compress, tune
from kernelproof.studies.tlx.workloads import Case, Shape, cut_note, cuts, generate

# Few programs, for Triton's interpreter, but several tiles each way and none of the last ones full.
CPU_SHAPE = Shape(batch=5, m=150, n=136, k_user=138, k_cand=74, per_user=2)
MOST_INTERPRETED = 2**21  # elements of the candidates' features and the output

Step = Callable[..., Tensor]


class Steps:
    """Every call times all the steps so far together, so the stored samples are always of the latest edits."""

    def __init__(self, run: Run, case: Case) -> None:
        shape = case.shape
        if not run.on_gpu and shape.batch * max(shape.k_cand + shape.m, 128) * max(shape.n, 128) > MOST_INTERPRETED:
            raise ValueError(f"lce_shape: {shape} is too large for Triton's interpreter, which runs without a GPU")
        self.run, self.case, self.suite = run, case, Suite(run, [p.Baseline()])
        self.roof = costs.Roof.of(hardware.ceilings(run), case.dtype)
        run.add_table("costs", costs.predict(shape, case.dtype, self.roof))
        run.depart(f"{NO_TENSOR_CORES}, so step 3 is far slower than cuBLAS here" if run.on_turing else "")
        self._cut = ""  # the departure of the latest samples

    def time(self, name: str, compress: Step, prepare: Callable[..., Sequence[Tensor]] = lambda *given: given) -> None:
        """`prepare` turns the five tensors into the arguments of `compress`, before the clock starts."""
        self.suite.add(name, compress=compress, prepare=prepare)
        self._measure()

    def compare(self, released: Sequence[p.Compressor]) -> None:
        """Adds Meta's steps 3 and 4, our rebuild of each that cannot run, and our own kernel."""
        self._load(*(provider for provider in released if p.REBUILD_OF[provider.name] in (p.FUSED, p.PERSISTENT)))
        checks = self.suite.measure(Compress, [self.case], p.REBUILD_OF, timed=False).checks
        ran = {p.REBUILD_OF.get(name) for name in checks.get("contender", ())}
        rebuilt = [provider for provider in (p.Fused(), p.Persistent()) if provider.name not in ran]
        self._load(*rebuilt, p.Ours())
        tune(self.suite, self.case)
        self._measure()
        self.suite.show_left_out()

    def count(self, compress: Step) -> None:
        """Shows what each of its torch calls moves and computes, and the least time that this allows."""
        inputs = generate(self.case.shape, self.run.device, self.run.seed, dtype=self.case.dtype)
        calls = traffic(compress, inputs)
        rows = [(name, k.bytes / 1e6, k.operations / 1e9, 1e3 * self.roof.seconds(k)) for name, k in calls]
        table = pd.DataFrame(rows, columns=["call", "MB", "GFLOP", "at best, ms"]).set_index("call")
        table.loc["all"] = table.sum()
        display.table(table.reset_index())

    def _load(self, *providers: p.Compressor) -> None:
        for provider in providers:
            self.suite.attempt(provider.name, "", self.suite.load, provider)

    def _measure(self) -> None:
        """Each step has its own inputs, so a batch that fits the first steps may have to be cut for the later."""
        run, suite, count = self.run, self.suite, self.run.pick(cpu=3, quick=10, full=30)
        case, (samples, checks) = suite.largest(
            cuts(run, self.case), lambda case: suite.measure(Compress, [case], samples=count), needs=suite.providers
        )
        run.departures = [note for note in run.departures if note != self._cut]
        self._cut = cut_note(run, case, self.case)
        run.depart(self._cut)
        run.add_table("costs", costs.predict(case.shape, case.dtype, self.roof))
        self.run.add_table("samples", samples)
        self.run.add_table("checks", checks if len(checks) else tidy.join([]))
        if not samples.empty:
            table = milliseconds(samples).merge(checks, on="contender")
            errors = table[["error", "allowed"]].map("{:.1e}".format)
            display.table(errors.assign(contender=table["contender"], ms=table["median"])[["contender", "ms", *errors]])


def traffic(function: Step, inputs: Sequence[Tensor]) -> list[tuple[str, costs.Kernel]]:
    """Each torch call that makes or changes a tensor, with each tensor that it touches counted once."""
    in_place_product = {torch.ops.aten.baddbmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[-1]}
    calls = []

    class Counting(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
        ) -> Any:
            with FlopCounterMode(display=False, custom_mapping=in_place_product) as counter:
                out = func(*args, **(kwargs or {}))
            given = (item for arg in [*args, *(kwargs or {}).values()] for item in _items(arg))
            read = [item for item in given if isinstance(item, Tensor)]
            name = func.__name__.strip("_")
            in_place = func.__name__ == f"{name}_"
            if isinstance(out, Tensor) and read and (in_place or _storage(out) not in map(_storage, read)):
                size = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in [*read, out])
                calls.append((name, costs.Kernel(size, counter.get_total_flops())))
            return out

    with Counting():
        function(*inputs)
    return calls


def _items(argument: Any) -> Sequence[Any]:
    return argument if isinstance(argument, list | tuple) else [argument]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
