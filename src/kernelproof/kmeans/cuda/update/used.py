"""Which clusters have a row, on a GPU."""

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.cuda.update import programs

THREADS = 1024
_PROGRAM = Program(programs.KERNELS / "used.cu", {"BLOCK": THREADS})


def clusters_used(labels: torch.Tensor, k: int) -> torch.Tensor:
    """bool [B, K]. Does not synchronise."""
    stream = streams.current_stream(labels.device)
    batch, n = labels.shape
    used, blocks = (
        stream.empty((batch, k), torch.bool),
        programs.blocks_per_problem(stream, batch, ceil_div(n, THREADS)),
    )
    with stream.selected():
        stream.zero(used.data_ptr(), batch * k)
        stream.launch(_PROGRAM, "mark_used", batch * blocks, THREADS, labels.data_ptr(), used.data_ptr(), n, k, blocks)
    return used
