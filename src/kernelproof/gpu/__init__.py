"""What the libraries share of CUDA: devices, streams, NVRTC and Triton launches, pinned memory and collectives.

`include/` has the device headers: block-wide scans, and Hopper's mbarrier pipeline, ordered barrier, TMA and WGMMA.
"""
