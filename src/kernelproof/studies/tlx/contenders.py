"""Everyone who computes a linear compression here: by name, with the inputs and the machine that each needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from kernelproof import linear_compress
from kernelproof.gpu import streams
from kernelproof.lab.style import BASELINE, DESIGN, OURS, TORCH, TORCH_COMPILE
from kernelproof.studies.tlx import design, forms
from kernelproof.studies.tlx.forms import Call, Form
from kernelproof.studies.tlx.workloads import Inputs

BASELINE_PADDED, BASELINE_COPYING = f"{BASELINE}, padded", f"{BASELINE}, copy timed"
DECOMPOSED, PADDED = f"{DESIGN}, 1 decomposed", f"{DESIGN}, 2 padded"
FUSED, PERSISTENT = f"{DESIGN}, 3 fused (rebuilt)", f"{DESIGN}, 4 persistent (rebuilt)"
FUSED_WIDE, PERSISTENT_WIDE = f"{DESIGN}, 3 with a wider tile", f"{DESIGN}, 4 with a wider tile"
IN_PLACE, JOINED = f"{TORCH}, added in place", f"{TORCH}, joined"
AUTOTUNED = f"{TORCH_COMPILE}, max-autotune"
OURS_UNPADDED, OURS_CHECKING, OURS_TRITON = f"{OURS}, unpadded", f"{OURS}, check_indices=True", f"{OURS}, Triton"
OURS_SHUFFLED, OURS_BF16 = f"{OURS}, shuffled", f"{OURS}, bf16"

RUNGS = (BASELINE, DECOMPOSED, PADDED, FUSED, PERSISTENT)
WIDENED = (FUSED_WIDE, PERSISTENT_WIDE)
TORCH_FORMS = (PADDED, IN_PLACE, JOINED, TORCH_COMPILE, AUTOTUNED)  # all that start from the same inputs as ours


class Entry(NamedTuple):
    form: Form | None  # None for a rebuilt kernel, whose setting must be chosen first
    padded: bool = True
    needs_gpu: bool = False


class Rebuilt(NamedTuple):
    kernel: Callable[..., Tensor]
    settings: Sequence[Any]

    def form(self, setting: Any) -> Form:
        return lambda inputs: partial(self.kernel, *inputs, setting)


def rebuilt(name: str, inputs: Inputs) -> Rebuilt | str:
    """Step 3 or 4, or why it cannot run on these inputs."""
    if name in (FUSED, FUSED_WIDE):
        return Rebuilt(design.fused, design.FUSED_SETTINGS if name == FUSED else design.WIDE_FUSED_SETTINGS)
    settings = design.PERSISTENT_SETTINGS if name == PERSISTENT else design.WIDE_PERSISTENT_SETTINGS
    return design.persistent_obstacle(inputs.cand) or Rebuilt(design.persistent, settings)


def _ours(inputs: Inputs, check_indices: bool = False) -> Call:
    return partial(linear_compress, *inputs, check_indices=check_indices)


def _ours_in_triton(inputs: Inputs) -> Call:
    from kernelproof.lce.cuda import fused  # needs Triton, which a machine without a GPU may lack

    def call() -> Tensor:
        stream = streams.current_stream(inputs.cand.device)
        with stream.selected():
            return fused.compress(*inputs, stream)

    return call


ENTRIES = {
    BASELINE: Entry(forms.baseline, padded=False),
    BASELINE_PADDED: Entry(forms.baseline),
    BASELINE_COPYING: Entry(forms.copying_baseline, padded=False),
    DECOMPOSED: Entry(forms.decomposed, padded=False),
    PADDED: Entry(forms.decomposed),
    FUSED: Entry(None, needs_gpu=True),
    PERSISTENT: Entry(None, needs_gpu=True),
    FUSED_WIDE: Entry(None, needs_gpu=True),
    PERSISTENT_WIDE: Entry(None, needs_gpu=True),
    IN_PLACE: Entry(forms.in_place),
    JOINED: Entry(forms.copying_baseline),
    # On a CPU these would spend longer in a C++ compiler than the whole notebook takes.
    TORCH_COMPILE: Entry(forms.compiled, needs_gpu=True),
    AUTOTUNED: Entry(forms.autotuned, needs_gpu=True),
    OURS: Entry(_ours),
    OURS_UNPADDED: Entry(_ours, padded=False),
    OURS_CHECKING: Entry(partial(_ours, check_indices=True)),
    OURS_TRITON: Entry(_ours_in_triton, needs_gpu=True),
    OURS_SHUFFLED: Entry(_ours),
    OURS_BF16: Entry(_ours),
}
