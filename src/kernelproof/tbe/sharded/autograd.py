"""The nodes on either side of a rank's own lookup. Every rank builds the same ones, so backward keeps them in step."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from kernelproof.tbe.sharded.exchange import Exchange, Paths
from kernelproof.tbe.training.autograd import CPU_LEAF


def tie_weights(
    exchange: Exchange, paths: Paths, held: torch.Tensor, own: torch.Tensor | None, divisor: int
) -> torch.Tensor:
    """A rank whose own weights want no gradient must still work out the others', so the node gets a leaf as well."""
    return _HeldWeights.apply(exchange, paths, held, own, divisor, CPU_LEAF)


class _HeldWeights(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, paths: Paths, held: torch.Tensor, own: torch.Tensor | None, divisor: int, _: Any
    ) -> torch.Tensor:
        ctx.exchange, ctx.divisor = exchange, divisor
        ctx.save_for_backward(*paths)
        return held

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Only the tables' gradients are averaged here. Whatever made the weights has its own averaged later.
        own = ctx.exchange.from_holders(Paths(*ctx.saved_tensors), grad) * ctx.divisor
        return None, None, None, own if ctx.needs_input_grad[3] else None, None, None


class Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, paths: Paths, held: torch.Tensor, divisor: int, handshake: Callable[[], None]
    ) -> torch.Tensor:
        ctx.exchange, ctx.divisor, ctx.handshake = exchange, divisor, handshake
        ctx.save_for_backward(*paths)
        return exchange.collect_output(paths, held)

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        paths = Paths(*ctx.saved_tensors)  # first, as a checkpoint repeats forward's collectives to get them
        ctx.handshake()
        held = ctx.exchange.spread_gradient(paths, grad)
        return None, None, held if ctx.divisor == 1 else held / ctx.divisor, None, None
