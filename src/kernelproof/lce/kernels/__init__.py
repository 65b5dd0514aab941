"""Device code: the Hopper and mma.sync kernels in CUDA C++, and both passes for any input in Triton."""
