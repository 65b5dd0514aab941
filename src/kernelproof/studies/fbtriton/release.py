"""The authors' code: torchrec's folder `distributed/triton_tbe`, which the reader supplies, without the rest."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kernelproof.lab import Unavailable
from kernelproof.lab.bench import releases
from kernelproof.studies.fbtriton.providers import (
    FIXED_THRESHOLD,
    FORWARD,
    RELEASE,
    Layer,
    PublishedDesign,
    Settings,
    Tables,
    require_fbgemm_cuda,
)
from kernelproof.studies.fbtriton.reference import EPS, LR
from kernelproof.studies.fbtriton.workloads import Bags

PACKAGE, MODULE = "torchrec.distributed.triton_tbe", "triton_table_batched_embeddings"
KNOWN = {"a38ce9c9f1d3": "PR 4649, retyped", "052507009c5c": "376cac6"}
AMD_KERNELS = f"ads_mkl.ops.triton.amd.{MODULE}"  # Meta's own. Some commits import it on every card
FEATURE_GATE = "DISABLE_OFFSETS_ADJUSTMENT"  # newer than FBGEMM 1.6, and off by default
POST_CONFIG = {"short_run_buffer_size_weighted": 2}  # the post's value, which the release took later
THRESHOLD_FIELD = "long_run_threshold"  # also the size of a chunk. Before the config, it was a constant
BLACKWELL_GRID = 32 * 24_576  # its Hopper settings are marked untuned, and name this as the likeliest gain


@dataclass
class _ReleaseLayer(Layer):
    """The settings `backward_config` and `threshold` are for the release's per-card config, which is no attribute."""

    source: Any = None

    def configure(self, settings: Settings) -> None:
        attributes = dict(settings)
        fields = {**POST_CONFIG, **attributes.pop("backward_config", {})}
        if "threshold" in attributes:
            fields[THRESHOLD_FIELD] = attributes.pop("threshold")
        super().configure(attributes)
        if stock := self.source.stock_config:
            config = replace(stock(self.tables[0].device), **fields)
            self.source.resolve_backward_config = lambda *_: config


class Release(PublishedDesign):
    """`TritonTableBatchedEmbeddingBags`, from the folder `authors_code` or else from an installed torchrec."""

    name, requires = RELEASE, (("fbgemm_gpu", "fbgemm-gpu"),)

    def __init__(self, authors_code: str | Path | None = None, name: str | None = None, **settings: Any) -> None:
        super().__init__(name, **settings)
        self.folder = _find(authors_code)

    def load(self, device: torch.device) -> None:
        if self.folder is None:
            raise Unavailable("needs torchrec's folder triton_tbe, which is in no wheel: see authors_code")
        require_fbgemm_cuda(device)
        source = _import(self.folder)
        if self.change and not (source.stock_config and hasattr(source.stock_config(device), THRESHOLD_FIELD)):
            raise Unavailable(FIXED_THRESHOLD)
        self.code = releases.authors("torchrec", source.__file__, KNOWN) + self.change

    def build(
        self,
        tables: Tables,
        device: torch.device,
        bags: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> Layer:
        source = _import(self.folder)
        kind, optimized = source.TritonTableBatchedEmbeddingBags, "enable_triton_tbe_optimizations"
        module = kind(
            list(tables),
            weights_precision=dtype,
            output_dtype=torch.float32,
            stochastic_rounding=False,
            learning_rate=LR,
            eps=EPS,
            optimizer=source.OptimType.EXACT_ROWWISE_ADAGRAD,
            device=device,
            bag_size_hints=bags and list(bags),
            **({optimized: True} if optimized in inspect.signature(kind).parameters else {}),  # later commits' switch
        )
        weights, state = module.split_embedding_weights(), [states[0] for states in module.split_optimizer_states()]
        return _ReleaseLayer(module, [table.zero_() for table in weights], state, source=source)  # uninitialised

    def candidates(self, workload: Bags, work: str) -> Mapping[str, Settings]:
        if work == FORWARD:
            checks: dict[str, Settings] = {"CUDA check": {}, "fused check": {"fused_bounds_check": True}}
            if "bags" in self.hints(workload):  # as if it had been built without them
                checks |= {f"{name}, no histogram": {**own, "_histogram_feature": -1} for name, own in checks.items()}
            return {} if workload.weighted else checks
        if not _import(self.folder).stock_config:
            return {}
        configs: dict[str, Settings] = {"its grid": {}, "Blackwell's grid": {"short_run_programs": BLACKWELL_GRID}}
        if len({max(width - 1, 31).bit_length() for width in workload.widths}) > 1:
            # With buckets, some commits copy their offsets to the GPU in every backward pass, and so wait for it.
            configs |= {f"{name}, no buckets": {**own, "enable_dim_bucketing": False} for name, own in configs.items()}
        return {name: {"backward_config": config} for name, config in configs.items()}

    def update_kernels(self) -> Sequence[str]:
        return "tbe_backward_short_run", "tbe_backward_long_run"


def _find(authors_code: str | Path | None) -> Path | None:
    marker = f"triton_tbe/{MODULE}.py"
    if parent := releases.locate(authors_code, marker):
        return parent / "triton_tbe"
    installed = importlib.util.find_spec("torchrec")  # does not import it
    files = [Path(root, "distributed", marker) for root in (installed and installed.submodule_search_locations) or ()]
    return next((file.parent for file in files if file.is_file()), None)


@cache
def _import(folder: Path) -> Any:
    """Its main module. A package that is already in `sys.modules` is not looked for, and neither are its parents."""
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]
    sys.modules[PACKAGE] = package = ModuleType(PACKAGE)
    package.__path__ = [str(folder)]
    stand_in = sys.modules.setdefault(AMD_KERNELS, _AnyNames(AMD_KERNELS))
    try:
        source: Any = importlib.import_module(f"{PACKAGE}.{MODULE}")
    finally:
        if isinstance(stand_in, _AnyNames):
            del sys.modules[AMD_KERNELS]
    if not hasattr(gates := source.FeatureGateName, FEATURE_GATE):  # rebound in its namespace, not in FBGEMM's
        off = SimpleNamespace(is_enabled=lambda: False)
        source.FeatureGateName = SimpleNamespace(**gates.__members__, **{FEATURE_GATE: off})
    source.stock_config = getattr(source, "resolve_backward_config", None)  # 376cac6 has none
    return source


class _AnyNames(ModuleType):
    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)
