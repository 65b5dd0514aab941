"""Exact k-means on the GPU."""

from typing import TYPE_CHECKING, Any

from kernelproof.kmeans.functional import assign, nearest, update

if TYPE_CHECKING:
    from kernelproof.kmeans.estimator import KMeans

__all__ = ["KMeans", "assign", "nearest", "update"]


def __getattr__(name: str) -> Any:
    """Only the estimator needs scikit-learn, whose import takes longer than most fits."""
    if name != "KMeans":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernelproof.kmeans.estimator import KMeans

    return KMeans


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
