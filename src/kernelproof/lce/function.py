"""The public function."""

import torch
from torch import Tensor

from kernelproof._utils.arrays import Array, export, library_of
from kernelproof._utils.validation import check_flag
from kernelproof.lce import operators
from kernelproof.lce.arguments import as_tensors, refuse_nested


def linear_compress(
    w_user: Array, w_cand: Array, user: Array, cand: Array, cand_to_user: Array, check_indices: bool = True
) -> Array:
    """`out[b] = w_user @ user[cand_to_user[b]] + w_cand @ cand[b]`, summed in at least fp32 and rounded once.

    w_user: [M, Ku].
    w_cand: [M, Kc].
    user: [U, Ku, N].
    cand: [B, Kc, N]. The result, a contiguous [B, M, N], has its dtype and device and is its kind of array.
    cand_to_user: [B] integers from 0 to U - 1, in any order.
    check_indices: True raises IndexError for an index out of range, and so waits for the GPU to read the indices.
        False never waits: such a candidate's output is NaN, and it adds nothing to any gradient.

    Under `torch.autocast`, tensors other than float64 are first cast to its dtype, as for `@`.
    """
    if type(check_indices) is not bool:
        check_flag("check_indices", check_indices)
    if not (
        isinstance(w_user, Tensor)
        and isinstance(w_cand, Tensor)
        and isinstance(user, Tensor)
        and isinstance(cand, Tensor)
        and isinstance(cand_to_user, Tensor)
    ):
        w_user, w_cand, user, features, cand_to_user = as_tensors(w_user, w_cand, user, cand, cand_to_user)
        if (library := library_of(cand)) == "torch":
            return linear_compress(w_user, w_cand, user, features, cand_to_user, check_indices)
        with torch.autocast(features.device.type, enabled=False):  # which NumPy's and CuPy's `@` know nothing of
            out = linear_compress(w_user, w_cand, user, features, cand_to_user, check_indices)
        return export(out.detach(), library, out.device)
    if w_user.is_nested or w_cand.is_nested or user.is_nested or cand.is_nested or cand_to_user.is_nested:
        refuse_nested(w_user, w_cand, user, cand, cand_to_user)
    return operators.call(w_user, w_cand, user, cand, cand_to_user, check_indices)
