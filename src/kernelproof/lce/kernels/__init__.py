"""Device code: the Hopper kernel in CUDA C++, and the portable forward and the backward in Triton."""
