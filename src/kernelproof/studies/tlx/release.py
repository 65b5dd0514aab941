"""Meta's own five rungs, from the package `ikbo` in FBGEMM's repository, which the reader supplies."""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module, reload
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from kernelproof.gpu.card import card_of
from kernelproof.lab import Contender, Process, Unavailable, measure
from kernelproof.lab.bench.host import usable_cores
from kernelproof.lab.bench.releases import authors, locate
from kernelproof.lab.results import provenance
from kernelproof.studies.tlx import providers as p
from kernelproof.studies.tlx.design import NO_TENSOR_CORES, FusedSettings, PersistentSettings
from kernelproof.studies.tlx.tuning import TUNED, Tuning
from kernelproof.studies.tlx.workloads import Inputs

TLX = "triton.language.extra.tlx"
SIDES = "BM", "BN", "BK"  # the release's names for a tile's rows, columns and depth
COMMITS = dict.fromkeys(["af63cd698986", "097313c5e279", "0ae4a726de00"], "71d6f8b22")  # by each file's SHA-256

SET_UP = (
    "Calls are timed one at a time and interleaved, with the gaps between their kernels. Meta's script runs each rung "
    "back to back for 100 ms, and sums its kernels' times from a profiler. Both clear L2 before every call.",
    "The release's tuners try all their settings, but time them on our clock, on which they are then judged.",
    "The weights are scaled and the padding is zeros, so that every rung has the same answer. In Meta's script both "
    "are standard Gaussians.",
)


class Released(p.Compressor):
    """Steps 1 and 2. Like the rest of the release, they take the candidates' tensors first."""

    needs_gpu = True
    requires: Sequence[Any] = ["ikbo"]
    module, function = "torch_lce", "torch_decomposed_lce"

    def load(self, device: torch.device) -> None:
        self.code = authors("FBGEMM", str(self.ops().__file__), COMMITS)

    def ops(self) -> Any:
        return import_module(f"ikbo.ops.{self.module}")

    def compress(self, inputs: Inputs) -> p.Call:
        w_user, w_cand, user, cand, cand_to_user = inputs
        return partial(getattr(self.ops(), self.function), w_cand, w_user, cand, user, cand_to_user)


class ReleasedBaseline(Released):
    def compress(self, inputs: Inputs) -> p.Call:
        return partial(self.ops().torch_lce, torch.cat(inputs[:2], dim=1), p.joined_features(inputs))


class ReleasedKernel(Released):
    """Step 3 under fbtriton. Its first call tunes it for that M, N and K, and the choice then serves every batch."""

    requires: Sequence[Any] = "ikbo", (TLX, "fbtriton")
    module = function = "triton_ikbo_lce"
    compiler, tuning, dtype = "fbtriton", TUNED, torch.float16

    def load(self, device: torch.device) -> None:
        if (
            device.type == "cuda" and card_of(device).architecture == 75
        ):  # where one tile takes half a minute to compile
            raise Unavailable(f"is tuned over tiles for tensor cores, and {NO_TENSOR_CORES}")
        super().load(device)
        if reason := self.refusal():
            raise Unavailable(reason)
        if self.tuning or hasattr(self.tuner(), "held_to"):
            reload(self.ops())  # for a tuner with the released settings and no earlier run's choice
        if self.tuning:
            self.hold(self.tuner())
        self.code += f" with {self.compiler} {provenance.version(self.compiler) or import_module('triton').__version__}"
        tuner = self.tuner()
        tuner.early_config_prune, tuner.do_bench = partial(compile_together, tuner.fn), partial(time_setting, device)

    def refusal(self) -> str | None:
        """Why it cannot take the type."""
        return "cannot take dtype=fp32: Triton would round it to TF32" if self.dtype == torch.float32 else None

    def hold(self, tuner: Any) -> None:
        """Puts the fixed values into the tuner's settings. The release's launchers size their buffers from those."""
        settings = self.tuning.apply(map(self.from_config, tuner.configs))
        tuner.configs, tuner.held_to = [self.to_config(each, tuner.configs[0]) for each in settings], self.tuning

    def from_config(self, config: Any) -> Any:
        return FusedSettings._make([*(config.kwargs[side] for side in SIDES), config.num_stages, config.num_warps])

    def to_config(self, setting: Any, like: Any) -> Any:
        return _changed(like, dict(zip(SIDES, setting[:3], strict=True)), setting.stages, setting.warps)

    def tuner(self) -> Any:
        return getattr(self.ops(), f"{self.function}_kernel")

    def setting(self) -> str:
        tuner = self.tuner()
        best = tuner.best_config
        tile, stages = "{BM}×{BN}×{BK}".format(**best.kwargs), best.kwargs.get("NUM_STAGES", best.num_stages)
        return f"{tile}, {stages} stages, {best.num_warps} warps, of {len(tuner.configs)}"


class ReleasedOnStockTriton(ReleasedKernel):
    """Step 3 uses nothing of TLX, but shares a file with step 4, which imports it. An empty module stands in."""

    requires, compiler = ("ikbo", "triton"), "Triton"

    def load(self, device: torch.device) -> None:
        if find_spec(TLX):
            raise Unavailable("needs stock Triton, in whose place fbtriton is installed")
        sys.modules[TLX] = ModuleType(TLX)
        try:
            super().load(device)
        finally:
            del sys.modules[TLX]


class ReleasedPersistent(ReleasedKernel):
    """As in Meta's script, the flags are made once, and every timed call clears them."""

    module = function = "tlx_ikbo_lce"

    def load(self, device: torch.device) -> None:
        if device.type == "cuda" and (card := card_of(device)).capability[0] != 9:
            raise Unavailable(f"needs a GPU of the Hopper generation, not {card.name}")
        super().load(device)

    def refusal(self) -> str | None:
        return None if self.dtype == torch.float16 else "cannot take any dtype but fp16"

    def from_config(self, config: Any) -> Any:
        return PersistentSettings(*(config.kwargs[name] for name in (*SIDES, "NUM_STAGES")))

    def to_config(self, setting: Any, like: Any) -> Any:
        return _changed(like, dict(zip((*SIDES, "NUM_STAGES"), setting, strict=True)), like.num_stages, like.num_warps)

    def compress(self, inputs: Inputs) -> p.Call:
        call: Callable[..., torch.Tensor] = super().compress(inputs)
        return partial(call, self.ops().create_user_flag(inputs.w_user, inputs.user))


def providers(
    authors_code: str | os.PathLike[str] | None, dtype: torch.dtype = torch.float16, tuning: Tuning = TUNED
) -> list[Released]:
    """The rungs in order. An fbtriton that lies in `authors_code` gets processes of its own."""
    folder, fork = locate(authors_code, "ikbo/ops/tlx_ikbo_lce.py"), locate(authors_code, TLX.replace(".", "/"))
    path = [folder] if folder else []
    process = Process(path=[fork]) if fork and (folder or find_spec("ikbo")) else None
    kernel: dict[str, Any] = {"path": path, "dtype": dtype, "tuning": tuning}
    return [
        ReleasedBaseline(p.META_BASELINE, path=path, padded=False),
        Released(p.META_DECOMPOSED, path=path, padded=False),
        Released(p.META_PADDED, path=path),
        ReleasedOnStockTriton(p.META_FUSED, **kernel),
        ReleasedKernel(p.META_FUSED_FORK, process=process, **kernel),
        ReleasedPersistent(p.META_PERSISTENT, process=process, **kernel),
    ]


def compile_together(kernel: Any, configs: list[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
    """A tuner's hook for pruning, which prunes nothing. Left alone, the tuner compiles for minutes on one core."""
    import triton

    # A setting that does not compile fails again when the tuner comes to it, which knows what to do.
    with ThreadPoolExecutor(usable_cores()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for config in configs:
            if config.pre_hook:
                config.pre_hook(arguments | config.all_kwargs())
            kernel.warmup(*arguments.values(), grid=(1,), **config.all_kwargs())
    return configs


def time_setting(device: torch.device, call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """A tuner's timer, in milliseconds. Its own differs between the two compilers, and from the verdicts' clock."""
    call()  # loads the kernel, which would make the first hold a long one
    samples = measure({"setting": Contender(call, "queued")}, device=device, samples=9, flush_l2=True)
    return list(1e3 * samples["seconds"].quantile(list(quantiles)))


def _changed(config: Any, constants: dict[str, int], stages: int, warps: int) -> Any:
    changed = copy.copy(config)
    # Everything is set again, since `Config.__setstate__` drops what it does not know.
    vars(changed).update(vars(config), kwargs=config.kwargs | constants, num_stages=stages, num_warps=warps)
    return changed
