"""The operators' derivatives.

`torch.library.register_autograd` would drop forward mode's tangents without a word, so the operators have their own
kernel for autograd's dispatch key, which every call passes through: an exported program's too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from kernelproof._utils import torch_internals
from kernelproof.lce.arguments import DIMENSIONS
from kernelproof.lce.groups import out_of_range

_operators = torch.ops.kernelproof


def kernel(operator: Any, function: type[Function]) -> Callable[..., Any]:
    schema = torch_internals.operator_schema(operator)
    names = [argument.name for argument in schema.arguments if argument.name in ("grad", *DIMENSIONS)]
    floats = len(names) - 1  # they come first, before the indices

    def below(keys: Any, *arguments: Any) -> Any:
        with torch_internals.AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch_internals.after_autograd_keyset, *arguments)

    def run(keys: Any, *arguments: Any) -> Any:
        if torch_internals.forward_ad_level() >= 0:
            _refuse_tangents(names, arguments[:floats])
        if torch.is_grad_enabled() and torch_internals.any_requires_grad(*arguments[:floats]):
            return function.apply(partial(below, keys), *arguments)
        return below(keys, *arguments)

    return run


class Product(Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:5])
        return compute(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        return _spread(_operators.linear_compress_backward.default(*grads, *ctx.saved_tensors, needed[1:5]), needed)


class Gradients(Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., list[Tensor]], *arguments: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*arguments[:-1])
        ctx.returned = arguments[-1]
        return tuple(compute(*arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """The product is linear in the weights and in the features, so the same operators serve again."""
        grad, *inputs, cand_to_user = ctx.saved_tensors
        needed, found = ctx.needs_input_grad, []
        directions = [
            tensor.new_zeros(tensor.shape) if direction is None else direction
            for tensor, direction in zip(inputs, _spread(grads, ctx.returned), strict=True)
        ]
        if needed[1]:
            product = _operators.linear_compress_unchecked.default
            with torch.autocast(grad.device.type, enabled=False):  # the forward pass has chosen the dtype
                of_grad = product(*directions[:2], *inputs[2:], cand_to_user)
                of_grad = of_grad + product(*inputs[:2], *directions[2:], cand_to_user)
            found.append(of_grad.masked_fill(out_of_range(cand_to_user, inputs[2].shape[0])[:, None, None], 0))
        if any(needed[2:6]):
            found += _operators.linear_compress_backward.default(grad, *directions, cand_to_user, needed[2:6])
        return _spread(found, needed)


def _spread(gradients: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    found = iter(gradients)
    return tuple(next(found) if wanted else None for wanted in needed)


def _refuse_tangents(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(names, tensors, strict=False):
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but linear_compress has no forward-mode derivative")
