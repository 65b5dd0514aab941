"""Exact GPU kernels, and the notebooks that test the published speed-ups they compete with."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelproof.bpe import Tokenizer, accelerate
    from kernelproof.kmeans import KMeans
    from kernelproof.lce import linear_compress
    from kernelproof.tbe import EmbeddingOptimizer, ShardedEmbeddingBag, TableBatchedEmbeddingBag

__all__ = [
    "EmbeddingOptimizer",
    "KMeans",
    "ShardedEmbeddingBag",
    "TableBatchedEmbeddingBag",
    "Tokenizer",
    "accelerate",
    "linear_compress",
]
__version__ = "0.1.0"

# Imported on first use, so that the command line starts without loading torch.
_LIBRARY_OF = {
    "EmbeddingOptimizer": "tbe",
    "KMeans": "kmeans",
    "ShardedEmbeddingBag": "tbe",
    "TableBatchedEmbeddingBag": "tbe",
    "Tokenizer": "bpe",
    "accelerate": "bpe",
    "linear_compress": "lce",
}


def __getattr__(name: str) -> Any:
    if name not in _LIBRARY_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_LIBRARY_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
