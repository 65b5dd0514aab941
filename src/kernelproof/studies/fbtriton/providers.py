"""Each library's embedding layer behind one interface: fp32 output, row-wise Adagrad and by default fp16 tables."""

import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from kernelproof.gpu.card import card_of
from kernelproof.lab import Process, Provider, Run, Unavailable, style
from kernelproof.lab.bench import releases, sizing
from kernelproof.lab.results import provenance
from kernelproof.lab.style import EMBEDDING_BAG, FBGEMM, FBGEMM_CPU, OURS
from kernelproof.studies.fbtriton import footprint
from kernelproof.studies.fbtriton.batches import Batch
from kernelproof.studies.fbtriton.reference import EPS, FIRST_STATE, FP16_SUMS, FP32_SUMS, LR
from kernelproof.studies.fbtriton.torch_bags import SparseEmbeddingBags
from kernelproof.studies.fbtriton.workloads import THRESHOLD, Bags, histogram_table
from kernelproof.tbe import TableBatchedEmbeddingBag

FORWARD, BACKWARD = "forward", "backward"

RELEASE, RELEASE_EARLY_SORT = style.AUTHORS, f"{style.AUTHORS}, sort in forward"
FBGEMM_DEFAULTS = f"{FBGEMM}, defaults"
FBGEMM_CHECK_1, FBGEMM_CHECK_2 = f"{FBGEMM}, check v1", f"{FBGEMM}, check v2"
DESIGN = f"{style.DESIGN} (rebuilt)"
DESIGN_32, DESIGN_SYNC = f"{DESIGN}, threshold 32", f"{DESIGN}, host waits"
DESIGN_EARLY_SORT = f"{DESIGN}, sort in forward"
PUBLISHED = RELEASE, DESIGN  # in the order in which they may decide a verdict
OURS_DEFAULTS, OURS_SYNC = f"{OURS}, defaults", f'{OURS}, "raise"'
OURS_EARLY_SORT, OURS_LATE_SORT = f"{OURS}, sort in forward", f"{OURS}, sort in backward"
FIXED_THRESHOLD = f"cannot take run_threshold, which this version fixes at {THRESHOLD}"

Tables = Sequence[tuple[int, int]]
Settings = Mapping[str, Any]  # attributes of a layer's module


class BoundsKernel(NamedTuple):
    call: Callable[[Tensor, Tensor], object]  # of indices and offsets
    bad_lookups: Tensor  # its count of them


@dataclass
class Layer:
    module: Any
    tables: Sequence[Tensor]
    state: Sequence[Tensor]
    check_bounds: BoundsKernel | None = None  # where that is a step of its own
    _defaults: dict[str, Any] = field(default_factory=dict)

    def configure(self, settings: Settings) -> None:
        """Sets these attributes of the module, and puts back any others that an earlier call changed."""
        for name in settings:
            self._defaults.setdefault(name, getattr(self.module, name))
        for name, value in {**self._defaults, **settings}.items():
            if getattr(self.module, name) != value:
                setattr(self.module, name, value)

    @torch.no_grad()
    def restart(self, start: Tensor) -> None:
        """`start` holds the tables, flattened, one after another."""
        parts = start.split([table.numel() for table in self.tables])
        for table, part, sums in zip(self.tables, parts, self.state, strict=True):
            table.copy_(part.view_as(table))
            sums.fill_(FIRST_STATE)


class LayerCache:
    """This process's layers, one per provider class. They are kept until a workload has other tables."""

    def __init__(self) -> None:
        self._key: object = None
        self._layers: dict[object, Layer] = {}

    def get(self, provider: "EmbeddingProvider", workload: Bags, device: torch.device) -> Layer:
        """A provider that is timed alone gets the others' memory if it needs it, and its layer is then not kept."""
        crowded = provider.timed_alone and not footprint.has_room_for_torch(workload, sizing.room(device))
        self.keep_only(() if crowded else workload.tables, device, workload.dtype)
        hints, layers = provider.hints(workload), {} if crowded else self._layers
        if (key := (type(provider), *hints.items())) not in layers:
            if device.type == "cuda":  # a layer that took part of a large free block would keep all of it reserved
                torch.cuda.empty_cache()
            layers[key] = provider.build(workload.tables, device, **hints)
        return layers[key]

    def keep_only(self, tables: Tables, device: torch.device, dtype: torch.dtype = torch.float16) -> None:
        if (tables, device, dtype) != self._key:
            self._key, self._layers = (tables, device, dtype), {}
            # A layer in a reference cycle keeps its tables, but collecting after every workload would be slow.
            if device.type == "cuda" and torch.cuda.memory_allocated(device) > card_of(device).memory_bytes // 32:
                gc.collect()


LAYERS = LayerCache()


class EmbeddingProvider(Provider):
    """A subclass needs only a `name` and `build`, which gets the keyword `dtype` if the tables are not fp16.

    Instances of one class share a layer, and so one copy of the tables. Each sets its `settings` on the module before
    every call, so an option that is fixed in `build` takes a subclass. `note` is listed beside the verdicts.
    """

    tolerance = FP32_SUMS
    waits_in = ""  # FORWARD or BACKWARD, if the host waits for the GPU there. That takes the wall clock
    capturable = False  # whether to try its step as a CUDA graph
    lacks = ""  # "pool" or "update", if it has only the other

    def __init__(self, name: str | None = None, *, process: Process | None = None, note: str = "", **settings: Any):
        super().__init__(name, process=process)
        self.note, self.settings = note, settings

    @staticmethod
    def from_functions(  # type: ignore[override]
        name: str, *, pool: Callable[..., Tensor] | None = None, update: Callable[..., object] | None = None
    ) -> Provider:
        """For `suite.add`. The module `functions` gives their signatures."""
        from kernelproof.studies.fbtriton.functions import Functions  # which imports this module

        return Functions(name, pool, update)

    def build(self, tables: Tables, device: torch.device) -> Layer:
        raise NotImplementedError

    def bind(self, layer: Layer, batch: Batch) -> Callable[[], Tensor]:
        """The forward pass on this batch. Backward through its output updates the tables."""
        return partial(layer.module, *batch)

    def hints(self, workload: Bags) -> Settings:
        """Further keywords for `build`: what a caller could tell it about the batches to come."""
        return {} if workload.dtype == torch.float16 else {"dtype": workload.dtype}

    def set_threshold(self, lookups: int) -> None:
        """The segment length at which it splits, and the size of a chunk. The baselines have no such setting."""

    def candidates(self, workload: Bags, work: str) -> Mapping[str, Settings]:
        """Named settings for the FORWARD or BACKWARD pass, of which none always wins. A workload gets the fastest."""
        return {}

    def update_kernels(self) -> Sequence[str]:
        """Parts of the names that a profiler shows for the kernels that sum gradients and update rows."""
        return ()


class Ours(EmbeddingProvider):
    """Rounds to nearest and never waits for its bounds check, like the peers."""

    name, capturable = OURS, True
    options: ClassVar[Settings] = {"stochastic_rounding": False, "bounds_check": "warn"}

    def set_threshold(self, lookups: int) -> None:
        self.settings["run_threshold"] = lookups

    def build(self, tables: Tables, device: torch.device, dtype: torch.dtype = torch.float16) -> Layer:
        adagrad: Settings = {"optimizer": "rowwise_adagrad", "lr": LR, "eps": EPS}
        module = TableBatchedEmbeddingBag(tables, dtype=dtype, device=device, seed=0, **adagrad, **self.options)
        return Layer(module, module.tables(), [entry["sum"] for entry in module.optimizer_state()])

    def update_kernels(self) -> Sequence[str]:
        from kernelproof.tbe.kernels.update import update_long_segments, update_short_segments  # imports Triton

        return [kernel.fn.__name__ for kernel in (update_short_segments, update_long_segments)]


class OursWithDefaults(Ours):
    name, waits_in, capturable = OURS_DEFAULTS, FORWARD, False
    options: ClassVar[Settings] = {}


class PublishedDesign(EmbeddingProvider):
    """The release or its rebuild."""

    needs_gpu = True
    change = ""  # to the design, as it follows `code`

    def hints(self, workload: Bags) -> Settings:
        suited = workload.dtype == torch.float16 and histogram_table(workload.tables, workload.bags) is not None
        return {**super().hints(workload), **({"bags": workload.bags} if suited else {})}

    def set_threshold(self, lookups: int) -> None:
        if lookups != THRESHOLD:
            self.settings["threshold"], self.change = lookups, f", changed to a threshold of {lookups:,}"


class Design(PublishedDesign):
    name, code = DESIGN, releases.REBUILD

    def set_threshold(self, lookups: int) -> None:
        super().set_threshold(lookups)
        self.settings["chunk"], self.code = lookups, releases.REBUILD + self.change

    def build(
        self,
        tables: Tables,
        device: torch.device,
        bags: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> Layer:
        from kernelproof.studies.fbtriton.design.module import PublishedEmbeddingBag  # imports Triton

        use_fbgemm = device.type == "cuda" and not _fbgemm_obstacle(device)
        module = PublishedEmbeddingBag(
            tables, lr=LR, eps=EPS, device=device, dtype=dtype, bags=bags, use_fbgemm=use_fbgemm
        )
        return Layer(module, module.tables(), module.momentum())

    def update_kernels(self) -> Sequence[str]:
        from kernelproof.studies.fbtriton.design.module import UPDATE_KERNELS

        return UPDATE_KERNELS


class FbgemmCpu(EmbeddingProvider):
    name, tolerance = FBGEMM_CPU, FP16_SUMS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        only_cpu = provenance.version("fbgemm-gpu-cpu") and not provenance.version("fbgemm-gpu")
        self.requires = [("fbgemm_gpu", "fbgemm-gpu-cpu" if only_cpu else "fbgemm-gpu")]  # both give this module

    def build(self, tables: Tables, device: torch.device, dtype: torch.dtype = torch.float16) -> Layer:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fb
        from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

        if dtype == torch.bfloat16:
            raise Unavailable("trains no bf16 tables")
        if any(width % 4 for _, width in tables):
            raise Unavailable("needs widths that are multiples of 4")
        place = (fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)
        if device.type == "cuda":
            place = (fb.EmbeddingLocation.DEVICE, fb.ComputeDevice.CUDA)
        module = fb.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, width, *place) for rows, width in tables],
            weights_precision=SparseType.from_dtype(dtype),
            output_dtype=SparseType.FP32,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
            stochastic_rounding=False,
            bounds_check_mode=fb.BoundsCheckMode.V2_WARNING,
            use_experimental_tbe=True,
        )
        state = [states[0] for states in module.split_optimizer_states()]
        check = BoundsKernel(module.prepare_inputs, module.bounds_check_warning)
        return Layer(module, module.split_embedding_weights(), state, check)

    def bind(self, layer: Layer, batch: Batch) -> Callable[[], Tensor]:
        if batch.per_sample_weights is None:
            return super().bind(layer, batch)
        # Unless told otherwise it computes the weights' gradient, which nobody else is asked for.
        no_gradients = torch.zeros(len(layer.tables), dtype=torch.int32, device=batch.indices.device)
        return partial(layer.module, *batch, feature_requires_grad=no_gradients)


class Fbgemm(FbgemmCpu):
    name, needs_gpu = FBGEMM, True

    def load(self, device: torch.device) -> None:
        require_fbgemm_cuda(device)
        self.code = f"{releases.AUTHORS} (FBGEMM {provenance.version('fbgemm-gpu')})"  # of the post's bounds check

    def candidates(self, workload: Bags, work: str) -> Mapping[str, Settings]:
        if work != FORWARD or self.settings:
            return {}
        return {
            f"{kernel} forward, check v{version}": {"is_experimental": experimental, "bounds_check_version": version}
            for kernel, experimental in (("experimental", True), ("standard", False))
            for version in (1, 2)
        }

    def update_kernels(self) -> Sequence[str]:
        return "kernel_warp_per_row", "kernel_cta_per_row"


class TorchEmbeddingBag(EmbeddingProvider):
    name, tolerance, waits_in = EMBEDDING_BAG, FP16_SUMS, BACKWARD
    timed_alone = True
    timer_options: Mapping[str, Any] = {"samples": 3, "warmup": 0}  # it is far slower than the rest

    def build(self, tables: Tables, device: torch.device, dtype: torch.dtype = torch.float16) -> Layer:
        module = SparseEmbeddingBags(tables, LR, EPS, device, dtype)
        return Layer(module, module.tables, module.state)

    def bind(self, layer: Layer, batch: Batch) -> Callable[[], Tensor]:
        return layer.module.bind(batch)


def fbgemm_builds(run: Run, note: str = "") -> list[EmbeddingProvider]:
    """FBGEMM's CUDA, with its CPU build as a stand-in on a machine without a GPU."""
    return [Fbgemm(note=note)] if run.on_gpu else [Fbgemm(), FbgemmCpu()]


def with_threshold(providers: Sequence[EmbeddingProvider], lookups: int | None) -> Sequence[EmbeddingProvider]:
    """Gives the parameter `run_threshold` to the design and to our layer. None leaves each its own."""
    if lookups is not None:
        for provider in providers:
            provider.set_threshold(lookups)
    return providers


def require_fbgemm_cuda(device: torch.device) -> None:
    if obstacle := _fbgemm_obstacle(device):
        raise Unavailable(obstacle)


def _fbgemm_obstacle(device: torch.device) -> str | None:
    if getattr(sys.modules.get("fbgemm_gpu"), "__variant__", None) != "cuda":
        return "needs the CUDA build of fbgemm-gpu, and another is installed"
    # PyPI's builds have kernels for sm_80, sm_90 and sm_100 only, and no PTX. One from source may have others.
    if device.type == "cuda" and (card := card_of(device)).capability[0] not in (8, 9, 10):
        try:
            torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(2, dtype=torch.int64, device=device))
        except RuntimeError:
            return f"needs a build of fbgemm-gpu with kernels for sm_{card.architecture}, which PyPI's lack"
    return None
