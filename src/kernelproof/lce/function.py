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

    It is differentiable. Under `torch.autocast`, tensors other than float64 are first cast to its dtype, as for `@`.

    Parameters
    ----------
    w_user : array of shape (M, Ku)
        The weights of the users' features.
    w_cand : array of shape (M, Kc)
        The weights of the candidates' features.
    user : array of shape (U, Ku, N)
        Each user's features.
    cand : array of shape (B, Kc, N)
        Each candidate's features, in fp16, bf16, fp32 or float64, as are the three above.
    cand_to_user : integer array of shape (B,)
        Each candidate's user, from 0 to U - 1, in any order.
    check_indices : bool, default=True
        True raises IndexError for an index out of range, and so waits for the GPU to read the indices.
        False never waits: such a candidate's output is NaN, and it adds nothing to any gradient.

    Returns
    -------
    array of shape (B, M, N)
        Contiguous, with the dtype and device of `cand`, and its kind of array: torch, NumPy or CuPy.

    Examples
    --------
    >>> import torch
    >>> from kernelproof import linear_compress
    >>> user = torch.tensor([1.0, 10.0]).view(2, 1, 1)
    >>> cand = torch.ones(3, 2, 1)
    >>> linear_compress(torch.ones(1, 1), torch.ones(1, 2), user, cand, torch.tensor([1, 0, 1])).flatten()
    tensor([12.,  3., 12.])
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
