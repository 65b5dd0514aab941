"""Launchers of the k-means++ kernels."""
