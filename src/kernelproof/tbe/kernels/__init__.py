"""Device code: the sort in CUDA C++, and the forward and the fused update in Triton."""
