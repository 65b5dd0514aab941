"""Makes the optimizer of a model's dense parameters part of an `EmbeddingOptimizer`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from kernelproof._utils import torch_internals


def adopt(dense: Optimizer, anchors: Sequence[torch.Tensor]) -> None:
    """Takes the anchors from it: a parameter in two groups would count twice in a norm over all of them."""
    if isinstance(dense, torch.optim.LBFGS):
        raise TypeError("dense cannot be LBFGS, which evaluates the model several times within a step")
    _refuse_scheduler(dense)
    taken = set(map(id, anchors))
    for group in dense.param_groups:
        kept = [id(parameter) not in taken for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
    for anchor in anchors:
        dense.state.pop(anchor, None)
    dense.register_step_pre_hook(_refuse_lone_step)


def step(dense: Any, loss_scale: torch.Tensor | None, found_inf: torch.Tensor | None) -> None:
    """As `GradScaler.step` would, given what it has told the `EmbeddingOptimizer`."""
    _refuse_scheduler(dense)
    told: dict[str, Any] = {"with_the_tables": True}
    if found_inf is not None and getattr(dense, "_step_supports_amp_scaling", False):
        told |= {"grad_scale": loss_scale, "found_inf": found_inf}
    elif found_inf:  # waits for the GPU
        return
    elif loss_scale is not None:
        _unscale(dense, inverse(loss_scale))
    vars(dense).update(told)
    try:
        dense.step()
    finally:
        for name in told:
            delattr(dense, name)


def inverse(loss_scale: torch.Tensor) -> torch.Tensor:
    return loss_scale.double().reciprocal().float()


def _refuse_scheduler(dense: Optimizer) -> None:
    if "step" in vars(dense):  # a scheduler wraps it
        raise ValueError("dense has a scheduler, which would not reach the tables: make it on the EmbeddingOptimizer")


def _refuse_lone_step(dense: Optimizer, *_: Any) -> None:
    if not getattr(dense, "with_the_tables", False):
        raise RuntimeError(
            f"this {type(dense).__name__} is part of an EmbeddingOptimizer. Step that one, or the tables do not train"
        )


@torch.no_grad()
def _unscale(dense: Optimizer, factor: torch.Tensor) -> None:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for group in dense.param_groups:
        for grad in (parameter.grad for parameter in group["params"] if parameter.grad is not None):
            by_device.setdefault(grad.device, []).append(torch_internals.stored_values(grad))
    for device, grads in by_device.items():
        torch_internals.foreach_mul_(grads, factor.reshape(()).to(device))
