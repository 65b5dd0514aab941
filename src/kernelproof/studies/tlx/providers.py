"""Each implementation of linear compression but Meta's release: torch's, our rebuild of the design, and ours."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelproof import linear_compress
from kernelproof._utils import torch_internals
from kernelproof.gpu import streams
from kernelproof.gpu.card import card_of
from kernelproof.lab import Provider, Unavailable
from kernelproof.lab.bench.releases import REBUILD
from kernelproof.lab.style import AUTHORS, BASELINE, DESIGN, OURS, TORCH, TORCH_COMPILE
from kernelproof.studies.tlx import design
from kernelproof.studies.tlx.tuning import TUNED
from kernelproof.studies.tlx.workloads import ALIGNMENT, Case, Inputs

Call = Callable[[], Tensor]

BASELINE_PADDED, BASELINE_COPYING = f"{BASELINE}, padded", f"{BASELINE}, copy timed"
DECOMPOSED, PADDED = f"{DESIGN}, 1 decomposed", f"{DESIGN}, 2 padded"
FUSED, PERSISTENT = f"{DESIGN}, 3 fused (rebuilt)", f"{DESIGN}, 4 persistent (rebuilt)"
FUSED_WIDE, PERSISTENT_WIDE = f"{DESIGN}, 3 with a wider tile", f"{DESIGN}, 4 with a wider tile"
IN_PLACE, JOINED = f"{TORCH}, added in place", f"{TORCH}, joined"
AUTOTUNED = f"{TORCH_COMPILE}, max-autotune"
OURS_UNPADDED, OURS_CHECKING, OURS_TRITON = f"{OURS}, unpadded", f"{OURS}, check_indices=True", f"{OURS}, Triton"
OURS_SHUFFLED, OURS_BF16 = f"{OURS}, shuffled", f"{OURS}, bf16"
META_BASELINE, META_DECOMPOSED, META_PADDED = (f"{AUTHORS}, {n}" for n in ("0 baseline", "1 decomposed", "2 padded"))
META_FUSED, META_FUSED_FORK = f"{AUTHORS}, 3 fused (Triton)", f"{AUTHORS}, 3 fused (fbtriton)"
META_PERSISTENT = f"{AUTHORS}, 4 persistent (TLX)"

RUNGS = (BASELINE, DECOMPOSED, PADDED, FUSED, PERSISTENT)
REBUILD_OF = {
    META_BASELINE: BASELINE,
    META_DECOMPOSED: DECOMPOSED,
    META_PADDED: PADDED,
    META_FUSED: FUSED,
    META_FUSED_FORK: FUSED,
    META_PERSISTENT: PERSISTENT,
}
TORCH_FORMS = (PADDED, IN_PLACE, JOINED, TORCH_COMPILE, AUTOTUNED)  # all that start from the same inputs as ours


class Compressor(Provider):
    """Keywords set attributes, so a variant is an instance."""

    padded = True  # each K arrives as a multiple of 8
    inputs: Mapping[str, Any] = {}  # for `generate`, where its inputs differ from the workload's
    synchronizes = False  # so it has no time without the host's
    settings: Sequence[Any] = ()  # a kernel's launch configurations, of which `tune` leaves the fastest

    def __init__(self, name: str | None = None, **attributes: Any) -> None:
        super().__init__(name)
        if unknown := [key for key in attributes if not hasattr(self, key)]:
            raise TypeError(f"{type(self).__name__} has no setting {unknown[0]!r}")
        vars(self).update(attributes)

    @staticmethod
    def from_functions(  # type: ignore[override]
        name: str, *, compress: Callable[..., Tensor], prepare: Callable[..., Sequence[Tensor]] | None = None
    ) -> "Compressor":
        """`compress` takes `linear_compress`'s five tensors, with each K padded.

        Or `prepare` takes them unpadded, before the clock starts, and returns the arguments of `compress`.
        """
        return Function(name, function=compress, prepare=prepare, padded=prepare is None)

    def supports(self, workload: Case) -> bool:
        return workload.with_host or not self.synchronizes

    def compress(self, inputs: Inputs) -> Call:
        """Does whatever is not to be timed, and returns the call that is."""
        raise NotImplementedError

    def setting(self) -> str:
        """The launch configuration of the last call, if there was a choice."""
        return str(self.settings[0]) if self.settings else ""


class Function(Compressor):
    """The reader's."""

    function: Any = None
    prepare: Any = None

    def compress(self, inputs: Inputs) -> Call:
        return partial(self.function, *(self.prepare(*inputs) if self.prepare else inputs))


class Baseline(Compressor):
    """Meta's: one product over features that were broadcast and joined beforehand."""

    name, code, padded = BASELINE, REBUILD, False

    def compress(self, inputs: Inputs) -> Call:
        return partial(product, torch.cat(inputs[:2], dim=1), joined_features(inputs))


class CopyingBaseline(Compressor):
    """The same, with the copy inside the call."""

    name, padded = BASELINE_COPYING, False

    def compress(self, inputs: Inputs) -> Call:
        weights = torch.cat(inputs[:2], dim=1)
        return lambda: product(weights, joined_features(inputs))


class Decomposed(Compressor):
    """Meta's step 1, and on padded inputs its step 2."""

    name, code, padded = DECOMPOSED, REBUILD, False

    def compress(self, inputs: Inputs) -> Call:
        return partial(_sum_of_products, *inputs)


class RebuiltKernel(Compressor):
    code, needs_gpu, tuning = REBUILD, True, TUNED
    fixed_tile = False  # its name says what its tile is

    def load(self, device: torch.device) -> None:
        if self.fixed_tile and self.tuning.tile:
            raise Unavailable(f"cannot take {self.tuning}: it has a tile of its own")
        self.settings = self.tuning.apply(self.settings)

    def require_16_bits(self, inputs: Inputs) -> None:
        if inputs.cand.dtype == torch.float32:
            raise Unavailable("cannot take dtype=fp32: it is written for 16 bits")


class Fused(RebuiltKernel):
    name = FUSED
    settings: Sequence[design.FusedSettings] = design.FUSED_SETTINGS

    def load(self, device: torch.device) -> None:
        """The usual settings give way to the card's. Any others are left as they are."""
        if device.type == "cuda" and self.settings is design.FUSED_SETTINGS:
            self.settings = design.fused_settings(card_of(device))
        elif device.type == "cuda" and self.settings is design.WIDE_FUSED_SETTINGS:
            self.settings = design.wide_fused_settings(card_of(device))
        if not self.settings:
            raise Unavailable(f"needs tensor cores for so wide a tile, and {design.NO_TENSOR_CORES}")
        super().load(device)

    def compress(self, inputs: Inputs) -> Call:
        self.require_16_bits(inputs)
        return partial(design.fused, *inputs, self.settings[0])


class Persistent(RebuiltKernel):
    name, settings = PERSISTENT, design.PERSISTENT_SETTINGS

    def load(self, device: torch.device) -> None:
        if obstacle := design.persistent_obstacle(torch.empty(0, ALIGNMENT, device=device)):  # the card's, whatever N
            raise Unavailable(obstacle)
        super().load(device)

    def compress(self, inputs: Inputs) -> Call:
        self.require_16_bits(inputs)
        if obstacle := design.persistent_obstacle(inputs.cand):
            raise Unavailable(obstacle)
        return partial(design.persistent, *inputs, self.settings[0])


class InPlace(Compressor):
    """cuBLAS adds the candidates' product to the gathered results, which saves a pass over the output."""

    name = IN_PLACE

    def compress(self, inputs: Inputs) -> Call:
        w_user, w_cand, user, cand, cand_to_user = inputs
        return lambda: product(w_user, user).index_select(0, cand_to_user).baddbmm_(_for_each(w_cand, cand), cand)


class Compiled(Compressor):
    """Step 2 for any number of users and candidates. torch compiles again only where one of them is 1."""

    name, needs_gpu = TORCH_COMPILE, True  # on a CPU, the C++ compiler would take longer than the whole notebook
    enabled = True

    def load(self, device: torch.device) -> None:
        if not self.enabled:
            raise Unavailable("takes too long to compile for the lean profile")

    def compress(self, inputs: Inputs) -> Call:
        aliases = [tensor.detach() for tensor in inputs]  # a mark stays on its tensor, and would reach `Autotuned`
        for batched in aliases[2:]:
            torch_internals.maybe_mark_dynamic(batched, 0)
        return partial(torch.compile(_sum_of_products, fullgraph=True), *aliases)


class Autotuned(Compressor):
    """Step 2 for this shape alone. torch tries its own Triton GEMMs against cuBLAS's, and may fuse the sum."""

    name, needs_gpu, enabled = AUTOTUNED, True, True

    def load(self, device: torch.device) -> None:
        if not self.enabled:
            raise Unavailable("is compiled only in the full profile, with autotune on")

    def compress(self, inputs: Inputs) -> Call:
        tuned = torch.compile(_sum_of_products, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")
        disabled = logging.root.manager.disable
        logging.disable(logging.ERROR)  # the tuner prints a traceback for each candidate that does not fit the card
        try:
            with redirect_stderr(io.StringIO()):
                tuned(*inputs)
        finally:
            logging.disable(disabled)
        return partial(tuned, *inputs)


class Ours(Compressor):
    """With `synchronizes`, it checks the indices, as it does by default."""

    name = OURS

    def load(self, device: torch.device) -> None:
        if self.inputs.get("dtype") == torch.bfloat16 and device.type == "cuda" and card_of(device).architecture == 75:
            raise Unavailable("needs bf16 instructions, which sm_75 lacks")

    def compress(self, inputs: Inputs) -> Call:
        return partial(linear_compress, *inputs, check_indices=self.synchronizes)


class OursInTriton(Compressor):
    name, needs_gpu = OURS_TRITON, True

    def compress(self, inputs: Inputs) -> Call:
        from kernelproof.lce.cuda import fused  # needs Triton, which a machine without a GPU may lack

        def call() -> Tensor:
            stream = streams.current_stream(inputs.cand.device)
            with stream.selected():
                return fused.compress(*inputs, stream)

        return call


def product(weights: Tensor, features: Tensor) -> Tensor:
    """Not `@`, which may fold the batch into one product, and copies the features to do so."""
    return torch.bmm(_for_each(weights, features), features)


def _sum_of_products(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor) -> Tensor:
    return product(w_cand, cand) + product(w_user, user).index_select(0, cand_to_user)


def _for_each(weights: Tensor, features: Tensor) -> Tensor:
    return weights.expand(features.shape[0], -1, -1)  # a stride of zero, not a copy


def joined_features(inputs: Inputs) -> Tensor:
    return torch.cat([inputs.user.index_select(0, inputs.cand_to_user), inputs.cand], dim=1)
