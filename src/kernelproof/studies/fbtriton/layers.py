"""Each library's embedding layer behind one interface: fp16 tables, fp32 output and row-wise Adagrad."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelproof.studies.fbtriton.batches import Batch
from kernelproof.studies.fbtriton.oracle import EPS, FIRST_STATE, FP16_SUMS, FP32_SUMS, LR
from kernelproof.studies.fbtriton.torch_bags import TorchBags

Tables = Sequence[tuple[int, int]]
Forward = Callable[[], Tensor]


class BoundsCheck(NamedTuple):
    call: Callable[[Tensor, Tensor], object]  # of indices and offsets
    bad_lookups: Tensor  # its count of them


@dataclass
class Layer:
    module: Any
    tables: Sequence[Tensor]
    state: Sequence[Tensor]
    bind: Callable[[Batch], Forward]
    tolerance: float = FP32_SUMS
    update_kernels: Sequence[str] = ()  # parts of the names that a profiler shows
    check_bounds: BoundsCheck | None = None  # where that is a step of its own
    _defaults: dict[str, Any] = field(default_factory=dict)

    def configure(self, settings: Mapping[str, Any]) -> None:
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


def ours(tables: Tables, device: torch.device, **options: Any) -> Layer:
    from kernelproof import TableBatchedEmbeddingBag

    module = TableBatchedEmbeddingBag(
        tables, optimizer="rowwise_adagrad", lr=LR, eps=EPS, dtype=torch.float16, device=device, seed=0, **options
    )
    state = [entry["sum"] for entry in module.optimizer_state()]
    kernels = ("update_short_segments", "update_long_segments")
    return Layer(module, module.tables(), state, partial(_call, module), update_kernels=kernels)


def ours_like_the_peers(tables: Tables, device: torch.device) -> Layer:
    return ours(tables, device, stochastic_rounding=False, bounds_check="warn")


def published(tables: Tables, device: torch.device) -> Layer:
    from kernelproof.studies.fbtriton.design import UPDATE_KERNELS, PublishedEmbeddingBag  # imports Triton

    module = PublishedEmbeddingBag(tables, lr=LR, eps=EPS, device=device)
    check = BoundsCheck(module.check, module.bad_lookups)
    return Layer(module, module.tables(), module.momentum(), partial(_call, module), FP32_SUMS, UPDATE_KERNELS, check)


def fbgemm(tables: Tables, device: torch.device) -> Layer:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fb
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    place = (fb.EmbeddingLocation.HOST, fb.ComputeDevice.CPU)
    if device.type == "cuda":
        place = (fb.EmbeddingLocation.DEVICE, fb.ComputeDevice.CUDA)
    module = fb.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *place) for rows, width in tables],
        weights_precision=SparseType.FP16,
        output_dtype=SparseType.FP32,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=fb.BoundsCheckMode.V2_WARNING,
        use_experimental_tbe=True,
    )

    def bind(batch: Batch) -> Forward:
        if batch.per_sample_weights is None:
            return partial(module, *batch)
        # Unless told otherwise it computes the weights' gradient, which nobody else is asked for.
        return partial(module, *batch, feature_requires_grad=torch.zeros(len(tables), dtype=torch.int32, device=device))

    state = [states[0] for states in module.split_optimizer_states()]
    kernels = ("kernel_warp_per_row", "kernel_cta_per_row")
    check = BoundsCheck(module.prepare_inputs, module.bounds_check_warning)
    return Layer(module, module.split_embedding_weights(), state, bind, FP16_SUMS, kernels, check)


def embedding_bag(tables: Tables, device: torch.device) -> Layer:
    module = TorchBags(tables, LR, EPS, device)
    return Layer(module, module.tables, module.state, module.bind, FP16_SUMS)


def _call(module: torch.nn.Module, batch: Batch) -> Forward:
    return partial(module, *batch)
