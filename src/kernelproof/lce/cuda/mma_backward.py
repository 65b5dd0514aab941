"""Launches the mma.sync kernel that sums the gradient of the candidates' weights."""

import struct
from functools import cache

import torch
from torch import Tensor

from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.lce.cuda import mma
from kernelproof.lce.cuda.mma_tiles import SOURCE, STRIP_COLUMNS, operand_constants
from kernelproof.lce.cuda.operands import has_whole_vectors, vector_of

SIDE, WARPS, CHUNK_STRIPS = 128, 4, 4
_PARAMS = struct.Struct("13q4I")  # as in weight_gradients.cu


def suits(stream: Stream, grad: Tensor, cand: Tensor) -> bool:
    """Triton's kernel is the faster one wherever it has tensor cores and can load vectors."""
    slow_in_triton = stream.capability < (8, 0) or (1, 1) in (vector_of(grad), vector_of(cand))
    return slow_in_triton and mma.suits(stream, grad, cand)


@cache
def program(dtype: torch.dtype, index_dtype: torch.dtype, aligned: bool, turing: bool) -> Program:
    shape = {"SIDE": SIDE, "WARPS": WARPS, "CHUNK_STRIPS": CHUNK_STRIPS}
    constants = shape | operand_constants(dtype, index_dtype, aligned, turing)
    return Program(SOURCE.with_name("weight_gradients.cu"), constants)


def weight_gradient(
    grad: Tensor, cand: Tensor, cand_to_user: Tensor, users: int, blocks: int, stream: Stream
) -> Tensor:
    """fp32 [M, Kc], from about `blocks` partial tiles. No size may be zero."""
    (batch, m, n), k = grad.shape, cand.shape[1]
    per_item, tiles = ceil_div(n, STRIP_COLUMNS), ceil_div(m, SIDE) * ceil_div(k, SIDE)
    per_split = CHUNK_STRIPS * ceil_div(batch * per_item, CHUNK_STRIPS * max(blocks // tiles, 1))
    partials = stream.empty((ceil_div(batch * per_item, per_split), m, k), torch.float32)
    params = _PARAMS.pack(
        grad.data_ptr(), *grad.stride(), m, cand.data_ptr(), *cand.stride(), k,
        cand_to_user.data_ptr(), partials.data_ptr(), users, n, per_item, batch * per_item, per_split,
    )  # fmt: skip
    aligned = has_whole_vectors(grad) and has_whole_vectors(cand)
    kernels = program(cand.dtype, cand_to_user.dtype, aligned, stream.capability < (8, 0))
    stream.launch_with_params(kernels, "weight_gradients", len(partials) * tiles, 32 * WARPS, params)
    return partials.sum(0)
