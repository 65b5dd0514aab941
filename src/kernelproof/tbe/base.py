"""What the sharded and the unsharded module have in common: the settings and counters of their training."""

from typing import Any

import torch

from kernelproof._utils.validation import check_flag
from kernelproof.tbe.engine import Engine
from kernelproof.tbe.update_rule import Optimizer, validate_number


class EmbeddingModule(torch.nn.Module):
    anchor: torch.nn.Parameter | None
    _engine: Engine
    _group: dict[str, Any] | None = None  # its parameter group in an `EmbeddingOptimizer`

    @property
    def bad_lookups(self) -> torch.Tensor:
        """How many lookups and invalid bags "warn" has skipped: an int64 on the device, which `zero_()` resets."""
        return self._engine.state.bad_lookups

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps a non-finite gradient has prevented: an int64 on the device, which `zero_()` resets."""
        return self._engine.state.skipped_steps

    @property
    def lr(self) -> float:
        """Setting it does not wait for the GPU, and reaches a CUDA graph that is already captured."""
        return self._engine.state.host_lr

    @lr.setter
    @torch.compiler.disable  # which would drop the write
    def lr(self, value: float) -> None:
        state = self._engine.state
        state.set_lr(validate_number("lr", value))
        state.chosen_lr, state.lr_is_managed = state.host_lr, True
        if self._group is not None:
            self._group.update(lr=self.lr)

    @property
    def step_in_backward(self) -> bool | None:
        """Changing it drops any gradient that has been collected."""
        return self._engine.step_in_backward

    @step_in_backward.setter
    def step_in_backward(self, value: bool | None) -> None:
        value = validate_step_in_backward(value, self._engine.optimizer)
        if value is not self._engine.step_in_backward:
            self.zero_grad()
            self._engine.zero_gradient()
            self._engine.step_in_backward = value


def validate_step_in_backward(value: bool | None, optimizer: Optimizer) -> bool | None:
    if value is None:
        return None
    check_flag("step_in_backward", value)
    if value and optimizer.name is None:
        raise ValueError("step_in_backward=True needs an optimizer to step with, not optimizer=None")
    return bool(value)
