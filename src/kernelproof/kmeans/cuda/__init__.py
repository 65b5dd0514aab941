"""Launchers of the GPU kernels. They need Triton, so callers import them on first use."""
