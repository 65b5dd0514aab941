"""Ties lookups into autograd. However many forwards a backward pass reaches, the engine gets them all at its end."""

from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from kernelproof._utils import torch_internals
from kernelproof.tbe.batch import Batch
from kernelproof.tbe.engine import Engine
from kernelproof.tbe.training import hooks
from kernelproof.tbe.training.gradient import OutputGrad
from kernelproof.tbe.training.proxy_gradient import attach, notice_zero_grad

NO_PASS = -1
# A pass ends, and so steps, on the thread that runs its last node. Autograd gives a CPU leaf to the thread that called
# `backward()`, whose caches are still warm from forward. On its GPU thread the same launches take twice as long.
CPU_LEAF = torch.empty(0, device="cpu", requires_grad=True)


def look_up(engine: Engine, batch: Batch, anchor: torch.Tensor | None) -> torch.Tensor:
    """With a fused optimizer, `anchor` is the empty parameter that stands for the tables."""
    # A reentrant checkpoint repeats forward inside one backward pass and starts another. The step is the outermost's.
    if anchor is not None and (current_pass := torch_internals.current_graph_task_id()) != NO_PASS:
        _step_of(engine, anchor, current_pass)
    elif anchor is not None and engine.gradient is not None:
        notice_zero_grad(anchor, engine)  # to free its memory before this batch needs any
    if not torch.is_grad_enabled():
        return engine.forward(batch, training=False)[0]
    if anchor is None:
        return Lookup.apply(engine, batch, batch.weights, *engine.weights.tensors())
    return Lookup.apply(engine, batch, batch.weights, *((CPU_LEAF, anchor) if anchor.requires_grad else (anchor,)))


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, engine: Engine, batch: Batch, weights: torch.Tensor | None, *trained: torch.Tensor
    ) -> torch.Tensor:
        needed = ctx.needs_input_grad
        out, ctx.segments = engine.forward(batch, training=any(needed[3:]))
        ctx.engine, ctx.size, ctx.version = engine, batch.size, engine.version() if needed[2] else None
        ctx.save_for_backward(batch.indices, batch.offsets, weights)
        in_backward = torch_internals.current_graph_task_id() != NO_PASS
        ctx.anchor, ctx.outer_pass = trained[-1], min(engine.open_steps, default=NO_PASS) if in_backward else NO_PASS
        return out

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        engine, batch, needed = ctx.engine, Batch._make((*ctx.saved_tensors, ctx.size)), ctx.needs_input_grad
        segments, ctx.segments = ctx.segments, None  # a loss that is kept must not keep them. Another pass sorts again.
        grad, fused = grad.contiguous(), engine.optimizer.name is not None
        if fused and needed[-1] and torch_internals.in_compiled_autograd():
            raise RuntimeError("compiled autograd skips the step at the end of backward: use optimizer=None with it")
        if fused and needed[-1] and is_reached(ctx.next_functions[-1][0], engine.collects):
            current_pass = torch_internals.current_graph_task_id()
            step = engine.open_steps.get(ctx.outer_pass) or _step_of(engine, ctx.anchor, current_pass)
            kept = grad.detach() if grad.requires_grad else grad
            output_grad = OutputGrad(batch, kept, torch_internals.version_counter(grad), segments)
            step.output_grads.append((output_grad, _stream_of(grad)))
        return (None,) * len(needed) if fused and not needed[2] else _gradients(ctx, grad, batch)


@once_differentiable
def _gradients(ctx: Any, grad: torch.Tensor, batch: Batch) -> tuple[torch.Tensor | None, ...]:
    engine, needed = ctx.engine, ctx.needs_input_grad
    if needed[2]:
        engine.require_version(ctx.version)
    weight_grad = engine.weight_gradient(batch, grad) if needed[2] else None
    trained = engine.optimizer.name is None and any(needed[3:])
    return None, None, weight_grad, *(engine.table_gradients(batch, grad) if trained else [None] * len(needed[3:]))


def is_reached(node: Any, collected: bool = False) -> bool:
    """False in a pass that asks only for other gradients, as `torch.autograd.grad(loss, weights)` does."""
    try:
        return torch_internals.will_engine_execute_node(node)
    except RuntimeError:  # it has no answer for a leaf that `torch.autograd.grad` was asked about
        if collected:
            raise NotImplementedError(
                "torch.autograd.grad cannot return the gradient of an embedding bag's tables, which is not a tensor. "
                "Leave the module's parameter out, call backward, or use optimizer=None"
            ) from None
        return True


class PendingStep:
    """Keeps gradients until a backward pass ends. A pass that fails drops its callbacks, and so changes nothing."""

    def __init__(self, engine: Engine, anchor: torch.Tensor, backward_pass: int) -> None:
        self.engine, self.anchor, self.backward_pass = engine, anchor, backward_pass
        self.output_grads: list[tuple[OutputGrad, torch.Stream | None]] = []

    @torch.compiler.disable
    def __call__(self) -> None:
        engine = self.engine
        del engine.open_steps[self.backward_pass]
        output_grads, self.output_grads = self.output_grads, []
        for output_grad, stream in output_grads:
            if stream is not None and (current := _stream_of(output_grad.grad)) is not None and current != stream:
                _take_over(output_grad, stream, current)
        if not output_grads:
            return
        with torch.no_grad():
            engine.receive([output_grad for output_grad, _ in output_grads])
        if engine.step_in_backward is None:
            hooks.record_step_in_backward(engine, self.backward_pass)
        if engine.step_in_backward:
            return
        if engine.ranks.group is None:
            attach(self.anchor, engine)
        else:  # last, since `DistributedDataParallel` sets the gradients in a callback of its own
            torch_internals.queue_callback(partial(attach, self.anchor, engine))


def _step_of(engine: Engine, anchor: torch.Tensor, current_pass: int) -> PendingStep:
    step = engine.open_steps.get(current_pass)
    if step is None:
        if not engine.open_steps:
            notice_zero_grad(anchor, engine)
        step = engine.open_steps[current_pass] = PendingStep(engine, anchor, current_pass)
        torch_internals.queue_callback(step)
    return step


def _stream_of(tensor: torch.Tensor) -> torch.Stream | None:
    return torch.accelerator.current_stream(tensor.get_device()) if tensor.is_cuda else None


def _take_over(output_grad: OutputGrad, stream: torch.Stream, current: torch.Stream) -> None:
    """A gradient arrives on its forward's stream, but the step runs on the one that `backward()` was called on."""
    current.wait_stream(stream)
    for tensor in (
        output_grad.grad,
        *output_grad.batch,
        *(output_grad.segments.segments if output_grad.segments else ()),
    ):
        if isinstance(tensor, torch.Tensor):
            tensor.record_stream(current)
