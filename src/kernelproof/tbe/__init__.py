"""Many embedding tables looked up in one launch, and trained by one fused update."""

from typing import TYPE_CHECKING, Any

from kernelproof.tbe.module import TableBatchedEmbeddingBag
from kernelproof.tbe.optimizer import EmbeddingOptimizer

if TYPE_CHECKING:
    from kernelproof.tbe.sharded.module import ShardedEmbeddingBag

__all__ = ["EmbeddingOptimizer", "ShardedEmbeddingBag", "TableBatchedEmbeddingBag"]


def __getattr__(name: str) -> Any:
    """The sharded module loads torch's distributed tensors and checkpoints, which a single process can do without."""
    if name != "ShardedEmbeddingBag":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernelproof.tbe.sharded.module import ShardedEmbeddingBag

    return ShardedEmbeddingBag


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
