"""Exact k-means on the GPU."""

from kernelproof.kmeans.estimator import KMeans
from kernelproof.kmeans.functional import assign, update

__all__ = ["KMeans", "assign", "update"]
