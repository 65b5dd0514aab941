"""Registers linear compression with torch: its operators, their shapes, their derivatives and autocast."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from kernelproof._utils import torch_internals
from kernelproof.lce import autograd, dispatch
from kernelproof.lce.arguments import check_tensors

_INPUTS = "Tensor w_user, Tensor w_cand, Tensor user, Tensor cand, Tensor cand_to_user"
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_COMPLIANT = torch.Tag.pt2_compliant_tag

_library = torch.library.Library("kernelproof", "FRAGMENT")
# A replayed graph cannot raise, so torch.compile must keep the check out of its CUDA graphs. The tag that says so
# covers a whole operator, which is why the product without the check has an operator of its own.
_library.define(
    f"linear_compress({_INPUTS}, bool check_indices=True) -> Tensor", tags=(_COMPLIANT, torch.Tag.cudagraph_unsafe)
)
_library.define(f"linear_compress_unchecked({_INPUTS}) -> Tensor", tags=(_COMPLIANT,))
_library.define(f"linear_compress_backward(Tensor grad, {_INPUTS}, bool[4] needed) -> Tensor[]", tags=(_COMPLIANT,))

checked = torch.ops.kernelproof.linear_compress.default
unchecked = torch.ops.kernelproof.linear_compress_unchecked.default
backward = torch.ops.kernelproof.linear_compress_backward.default
torch.fx.node.has_side_effect(checked)  # so that it raises even if its result goes unused


def call(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, check: bool) -> Tensor:
    operator = checked if check else unchecked
    if torch.compiler.is_compiling():
        floats, device_type = (w_user, w_cand, user, cand), cand.device.type
        # In the traced graph, since torch 2.11's cache of compiled graphs does not tell autocast's dtypes apart.
        autocast = device_type in _AUTOCAST_KEYS and torch.is_autocast_enabled(device_type)
        return operator(*(_cast(floats, device_type) if autocast else floats), cand_to_user)
    if torch_internals.forward_ad_level() >= 0 or _may_record(w_user, w_cand, user, cand):
        return operator(w_user, w_cand, user, cand, cand_to_user)
    # With no gradient to record, autograd's layer would only cost a second round trip from C++ to Python.
    with torch_internals.AutoDispatchBelowAutograd():
        return operator(w_user, w_cand, user, cand, cand_to_user)


def _may_record(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor) -> bool:
    return torch.is_grad_enabled() and (
        w_user.requires_grad
        or w_cand.requires_grad
        or user.requires_grad
        or cand.requires_grad
        or torch_internals.are_functorch_transforms_active()  # vmap's wrappers hide `requires_grad`
    )


def _fake_output(
    w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor, check_indices: bool = True
) -> Tensor:
    check_tensors(w_user, w_cand, user, cand, cand_to_user)
    return cand.new_empty((cand.shape[0], w_cand.shape[0], cand.shape[2]))


def _fake_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    *inputs, _, needed = arguments
    return [tensor.new_empty(tensor.shape) for tensor in compress(inputs, needed)]


def _cast(floats: Sequence[Tensor], device_type: str) -> list[Tensor]:
    dtype = torch.get_autocast_dtype(device_type)
    return [each.to(dtype) if each.is_floating_point() and each.dtype is not torch.float64 else each for each in floats]


def _autocasting(operator: Any, device_type: str, key: str) -> Callable[..., Tensor]:
    """What autocast does for `@`. `torch.library.register_autocast` casts to one dtype, not the region's."""
    keys = torch_internals.DispatchKeySet(getattr(torch_internals.DispatchKey, key))

    def run(*arguments: Any) -> Tensor:
        with torch_internals.ExcludeDispatchKeyGuard(keys):
            return operator(*_cast(arguments[:4], device_type), *arguments[4:])

    return run


for _operator, _real, _fake, _function in (
    (checked, dispatch.compress, _fake_output, autograd.Product),
    (unchecked, partial(dispatch.compress, check_indices=False), _fake_output, autograd.Product),
    (backward, dispatch.gradients, _fake_gradients, autograd.Gradients),
):
    _library.impl(_operator, _real, "CompositeExplicitAutograd")
    _library.impl(_operator, autograd.kernel(_operator, _function), "Autograd", with_keyset=True)
    torch.library.register_fake(_operator, _fake, lib=_library)

for _operator in (checked, unchecked):
    for _device_type, _key in _AUTOCAST_KEYS.items():
        _library.impl(_operator, _autocasting(_operator, _device_type, _key), _key)
