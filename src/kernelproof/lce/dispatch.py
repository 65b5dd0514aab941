"""Sends the operators' work to the kernels or to the reference."""

import itertools
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from kernelproof.gpu.device import resolve_device
from kernelproof.lce import reference
from kernelproof.lce.arguments import check_range, check_tensors


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def _gpu_module(name: str, device: torch.device) -> ModuleType:
    """Imported on first use, because a machine without a GPU may have no Triton."""
    resolve_device(device)  # explains a missing or mismatched CuPy
    return import_module(f"kernelproof.lce.cuda.{name}")


def compress(
    w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, check_indices: bool = True
) -> Tensor:
    check_tensors(w_user, w_cand, user, cand, cand_to_user)
    if on_gpu(cand):
        return _gpu_module("forward", cand.device).compress(w_user, w_cand, user, cand, cand_to_user, check_indices)
    if check_indices:
        check_range(cand_to_user, len(user))
    return reference.compress(w_user, w_cand, user, cand, cand_to_user)


def gradients(
    grad: Tensor,
    w_user: Tensor,
    w_cand: Tensor,
    user: Tensor,
    cand: Tensor,
    cand_to_user: Tensor,
    needed: Sequence[bool],
) -> list[Tensor]:
    """Of those among w_user, w_cand, user and cand that are needed, in that order, and contiguous."""
    check_tensors(w_user, w_cand, user, cand, cand_to_user)
    shape = len(cand), len(w_cand), cand.shape[2]
    if (grad.shape, grad.dtype, grad.device) != (shape, cand.dtype, cand.device):
        raise ValueError(f"grad must be like the output: {list(shape)}, {cand.dtype} and on {cand.device}")
    if not grad.numel() or not len(user):
        return [tensor.new_zeros(tensor.shape) for tensor in itertools.compress((w_user, w_cand, user, cand), needed)]
    path = _gpu_module("backward", cand.device) if on_gpu(cand) and cand.dtype != torch.float64 else reference
    of_w_user = of_w_cand = of_user = of_cand = None
    if needed[0] or needed[2]:
        of_w_user, of_user = path.user_gradients(grad, w_user, user, cand_to_user, needed[0], needed[2])
    if needed[1] or needed[3]:
        of_w_cand, of_cand = path.cand_gradients(grad, w_cand, cand, cand_to_user, len(user), needed[1], needed[3])
    return [gradient for gradient in (of_w_user, of_w_cand, of_user, of_cand) if gradient is not None]
