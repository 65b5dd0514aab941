"""Linear compression in plain torch. It defines the right answer, and serves the CPU, and float64 on any device.

Every product is an in-place call, which autocast leaves alone.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelproof._utils.arrays import add_in_order
from kernelproof.lce.groups import group_by_user, out_of_range

CHUNK_ELEMENTS = 1 << 21  # of features or outputs that are widened at a time


def compress(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor) -> Tensor:
    """[B, M, N]. A candidate whose index is out of range gets NaN."""
    m, n, wide = len(w_cand), cand.shape[2], _sum_dtype(cand)
    out = cand.new_empty((len(cand), m, n))
    if not out.numel():
        return out
    active, slots = _active_users(cand_to_user, len(user))
    w_user, w_cand = w_user.to(wide), w_cand.to(wide)
    per_user = w_user.new_empty((len(active) + 1, m, n))
    per_user[-1].fill_(torch.nan)
    for span in _chunks(len(active), w_user, n):
        features = user.index_select(0, active[span].clamp(max=len(user) - 1))
        _add_product(per_user[span].zero_(), w_user, features)
    for span in _chunks(len(cand), w_cand, n):
        out[span] = _add_product(per_user.index_select(0, slots[span]), w_cand, cand[span])
    return out


def cand_gradients(
    grad: Tensor, w_cand: Tensor, cand: Tensor, cand_to_user: Tensor, users: int, of_weights: bool, of_features: bool
) -> tuple[Tensor | None, Tensor | None]:
    """A candidate whose index is out of range has a constant output, so it gives and gets no gradient."""
    weights, absent = w_cand.to(_sum_dtype(cand)), out_of_range(cand_to_user, users)[:, None, None]
    total = weights.new_zeros(weights.shape) if of_weights else None
    each = cand.new_empty(cand.shape) if of_features else None
    for span in _chunks(len(cand), weights, cand.shape[2]):
        grads = grad[span].masked_fill(absent[span], 0).to(weights.dtype)
        if total is not None:
            _add_outer_products(total, grads, cand[span].masked_fill(absent[span], 0))
        if each is not None:
            each[span] = _add_product(grads.new_zeros(each[span].shape), weights.T, grads).masked_fill_(absent[span], 0)
    return None if total is None else total.to(cand.dtype), each


def user_gradients(
    grad: Tensor, w_user: Tensor, user: Tensor, cand_to_user: Tensor, of_weights: bool, of_features: bool
) -> tuple[Tensor | None, Tensor | None]:
    """An idle user gives and gets no gradient. Needs at least one user and one candidate."""
    weights, n = w_user.to(_sum_dtype(user)), user.shape[2]
    active, slots = _active_users(cand_to_user, len(user))
    sums = weights.new_zeros((len(active) + 1, *grad.shape[1:]))
    for span in _chunks(len(grad), weights, n):
        add_in_order(sums, slots[span], grad[span].to(sums.dtype))
    total = weights.new_zeros(weights.shape) if of_weights else None
    each = user.new_zeros(user.shape) if of_features else None
    for span in _chunks(len(active), weights, n):
        owners, spare = active[span].clamp(max=len(user) - 1), (active[span] == len(user))[:, None, None]
        if total is not None:
            _add_outer_products(total, sums[span], user.index_select(0, owners).masked_fill_(spare, 0))
        if each is not None:
            found = _add_product(sums.new_zeros((len(owners), *user.shape[1:])), weights.T, sums[span])
            each.index_add_(0, owners, found.masked_fill_(spare, 0).to(user.dtype))
    return None if total is None else total.to(user.dtype), each


def _active_users(cand_to_user: Tensor, users: int) -> tuple[Tensor, Tensor]:
    """The users that have candidates, and each candidate's place among them: past the end if it is out of range.

    To count them on a GPU would be to wait for it, so there they are followed by spare entries with the value U.
    """
    active = group_by_user(cand_to_user, users).users
    if active.is_cpu:
        active = active[active < users]
    slots = torch.searchsorted(active, cand_to_user.long().contiguous())
    return active, slots.masked_fill_(out_of_range(cand_to_user, users), len(active))


def _sum_dtype(features: Tensor) -> torch.dtype:
    """float64 where the caller's settings would let torch round a float32 product's inputs to TF32 or bf16."""
    backend = torch.backends.cuda if features.is_cuda else torch.backends.mkldnn
    exact = backend.matmul.fp32_precision in ("none", "ieee")
    return torch.promote_types(features.dtype, torch.float32) if exact else torch.float64


def _chunks(count: int, weights: Tensor, n: int) -> Iterator[slice]:
    step = max(CHUNK_ELEMENTS // (max(weights.shape) * n), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _add_product(sums: Tensor, weights: Tensor, features: Tensor) -> Tensor:
    """sums[i] += weights @ features[i]"""
    return sums.baddbmm_(weights.expand(len(sums), -1, -1), features.to(sums.dtype))


def _add_outer_products(total: Tensor, grads: Tensor, features: Tensor) -> None:
    """total += the sum over i of grads[i] @ features[i].T"""
    total.addmm_(grads.transpose(0, 1).flatten(1), features.transpose(0, 1).flatten(1).to(total.dtype).T)
