"""Forward on the GPU: the check of the indices, and the fastest kernel that can serve the inputs."""

import warnings

import torch
from torch import Tensor

from kernelproof.gpu import streams
from kernelproof.lce import reference
from kernelproof.lce.arguments import assert_range, check_range
from kernelproof.lce.cuda import fused, hopper, mma
from kernelproof.lce.cuda.indices import start_check
from kernelproof.lce.cuda.operands import as_indices

_warned = False


def compress(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, check: bool) -> Tensor:
    stream, indices = streams.current_stream(cand.device), as_indices(cand_to_user)
    with stream.selected():
        if check and cand.is_cuda and torch.cuda.is_current_stream_capturing():
            assert_range(indices, user.shape[0])
            check = False
        verdict = start_check(indices, user.shape[0], stream) if check and indices.numel() else None
        out = _product(w_user, w_cand, user, cand, indices, stream)
        if verdict and verdict():
            check_range(cand_to_user, len(user))
    return out


def _product(
    w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, indices: Tensor, stream: streams.Stream
) -> Tensor:
    if cand.dtype is torch.float64:
        return reference.compress(w_user, w_cand, user, cand, indices)
    if _suits_hopper(w_cand, user, cand, stream):
        return hopper.compress(w_user, w_cand, user, cand, indices, stream)
    if w_cand.numel() and mma.suits(stream, user, cand):
        return mma.compress(w_user, w_cand, user, cand, indices, stream)
    return fused.compress(w_user, w_cand, user, cand, indices, stream)


def _suits_hopper(w_cand: Tensor, user: Tensor, cand: Tensor, stream: streams.Stream) -> bool:
    global _warned
    if stream.capability != (9, 0) or cand.itemsize != 2 or not (w_cand.numel() and user.numel() and cand.numel()):
        return False
    obstacle = hopper.obstacle(user, cand, stream)
    if obstacle is not None and not _warned:
        _warned = True
        other = "mma.sync" if mma.suits(stream, user, cand) else "Triton"
        warnings.warn(f"linear_compress uses its slower {other} kernel: {obstacle}", RuntimeWarning, stacklevel=1)
    return obstacle is None
