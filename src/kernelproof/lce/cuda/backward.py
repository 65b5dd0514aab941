"""Launches the backward kernels. Both functions match the reference's, and need B, M, N and U of at least 1."""

from functools import cache

import torch
from torch import Tensor

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.gpu.streams import Stream
from kernelproof.gpu.triton_launch import Launcher
from kernelproof.lce.cuda import mma, mma_backward
from kernelproof.lce.cuda.operands import (
    SHALLOW,
    Tiling,
    as_indices,
    is_aligned,
    launcher,
    padded,
    tiling_for,
    vector_of,
)
from kernelproof.lce.groups import group_by_user
from kernelproof.lce.kernels.gradients import feature_gradients, sum_groups, weight_gradients
from kernelproof.lce.kernels.tiles import Vector

SUMS_AT_ONCE = 1 << 24  # fp32 elements: with more users than fit, they take turns
SUMMED_AT_ONCE = 4096  # elements: a few candidates' wide blocks, or many candidates' narrow ones
CROWD = 256  # candidates per user, from which there may be too few users to fill a card with wide blocks
PROGRAMS_PER_SM = 4  # the weights have too few tiles to fill a card, so K is split as well
WEIGHT_STAGES = 6  # each step first looks up its user, and Triton gives that load half of the pipeline


def cand_gradients(
    grad: Tensor, w_cand: Tensor, cand: Tensor, cand_to_user: Tensor, users: int, of_weights: bool, of_features: bool
) -> tuple[Tensor | None, Tensor | None]:
    stream, owners = streams.current_stream(cand.device), as_indices(cand_to_user)
    total, each = w_cand.new_empty(w_cand.shape) if of_weights else None, None
    if not cand.numel():
        return total, cand.new_empty(cand.shape) if of_features else None
    with stream.selected():
        if total is not None and mma_backward.suits(stream, grad, cand):
            blocks = PROGRAMS_PER_SM * stream.multiprocessors
            total.copy_(mma_backward.weight_gradient(grad, cand, owners, users, blocks, stream))
        elif total is not None:
            total.copy_(_weight_gradient(grad, cand, owners, users, False, stream))
        if of_features and cand.shape[1] <= mma.MAX_COUNT and mma.suits(stream, grad):
            each = mma.feature_gradients(grad, w_cand, owners, users, stream)
        elif of_features:
            each = cand.new_empty(cand.shape)
            _store_feature_gradients(each, padded(w_cand.T, stream), grad, owners, users, False, stream)
    return total, each


def user_gradients(
    grad: Tensor, w_user: Tensor, user: Tensor, cand_to_user: Tensor, of_weights: bool, of_features: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Sums each user's candidates first, so that the products are made once per user."""
    stream, users = streams.current_stream(user.device), len(user)
    total = w_user.new_zeros(w_user.shape, dtype=torch.float32) if of_weights else None
    each = user.new_zeros(user.shape) if of_features else None
    if user.numel():
        with stream.selected():
            groups = group_by_user(cand_to_user, users)
            transposed = padded(w_user.T, stream) if of_features else w_user.T
            step = max(SUMS_AT_ONCE // grad[0].numel(), 1)
            for first in range(0, len(groups.users), step):
                owners = groups.users[first : first + step]
                sums = _sum_groups(grad, owners, groups.members, groups.starts[first:], users, stream)
                if total is not None:
                    total += _weight_gradient(sums, user, owners, users, True, stream)
                if each is not None:
                    _store_feature_gradients(each, transposed, sums, owners, users, True, stream)
                del sums  # or two turns' sums would be held at once
    return None if total is None else total.to(user.dtype), each


@cache
def _group_summer(block: int, width: int) -> Launcher:
    warps = 8 if width == 1 else 4  # single values need an address each, and so more registers
    return Launcher(sum_groups, SUMMED_AT_ONCE // block, block, width, num_warps=warps)


def _sum_groups(grad: Tensor, owners: Tensor, members: Tensor, starts: Tensor, users: int, stream: Stream) -> Tensor:
    """fp32 [groups, M, N]. A spare group's sum is left unwritten."""
    _, m, n = grad.shape
    sums = grad.new_empty((len(owners), m, n), dtype=torch.float32)
    block = 64 if len(grad) >= CROWD * users else 512
    _group_summer(block, vector_of(grad).columns)(
        (stream.device, grad.dtype, is_aligned(grad)), len(owners) * ceil_div(m * n, block), stream,
        grad, *grad.stride(), owners, members, starts, sums, users, m, n,
    )  # fmt: skip
    return sums


def _tiling_for(rows: int, grad: Tensor, features: Tensor, stream: Stream, vectors: tuple[Vector, Vector]) -> Tiling:
    """Products of fp32 sums with 16-bit values take the most registers, and more still without vector loads."""
    if grad.dtype != features.dtype and (1, 1) in vectors:
        return SHALLOW._replace(warps=8)
    return tiling_for(rows, grad.itemsize, stream, *vectors)


def _store_feature_gradients(
    out: Tensor, transposed: Tensor, grad: Tensor, owners: Tensor, users: int, of_users: bool, stream: Stream
) -> None:
    (items, m, n), k = grad.shape, out.shape[1]
    vectors = vector_of(grad), vector_of(out)
    tiling = _tiling_for(k, grad, out, stream, vectors)
    launcher(feature_gradients, tiling, *vectors, of_users)(
        (stream.device, out.dtype, owners.dtype, is_aligned(grad)), tiling.programs(k, items * n), stream,
        transposed, transposed.stride(0), grad, *grad.stride(), owners, out, users, items, m, k, n,
    )  # fmt: skip


def _weight_gradient(
    grad: Tensor, features: Tensor, owners: Tensor, users: int, of_users: bool, stream: Stream
) -> Tensor:
    """fp32 [M, K]."""
    (items, m, n), k = grad.shape, features.shape[1]
    vectors = vector_of(grad), vector_of(features)
    tiling = _tiling_for(m, grad, features, stream, vectors)
    if grad.itemsize == 2:
        tiling = tiling._replace(stages=WEIGHT_STAGES)
    tiles, all_steps = tiling.programs(m, k), ceil_div(items * n, tiling.tile.depth)
    steps = ceil_div(all_steps, max(PROGRAMS_PER_SM * stream.multiprocessors // tiles, 1))
    partials = grad.new_empty((ceil_div(all_steps, steps), m, 4 * ceil_div(k, 4)), dtype=torch.float32)
    whole = n % tiling.tile.depth == 0 and all_steps < 1 << 31
    launcher(weight_gradients, tiling, *vectors, of_users, whole)(
        (stream.device, features.dtype, owners.dtype, is_aligned(grad), is_aligned(features)), len(partials) * tiles,
        stream, grad, *grad.stride(), features, *features.stride(), owners, partials, users, items, m, k, n, steps,
    )  # fmt: skip
    return partials.sum(0)[:, :k]
