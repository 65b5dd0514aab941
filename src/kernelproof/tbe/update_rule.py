"""The fused update's rule: its optimizer's settings, and what that keeps between steps."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch

from kernelproof._utils.validation import check_choice, check_flag

STATE_NAMES: dict[str | None, tuple[str, ...]] = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
    None: (),
}


@dataclass(frozen=True)
class Optimizer:
    name: str | None  # None leaves the step to the caller, who gets sparse gradients
    eps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    weight_decay: float = 0.0
    decay_mode: str = "decoupled"
    stochastic_rounding: bool = False

    @property
    def decay(self) -> str | None:
        return self.decay_mode if self.weight_decay else None

    def state_shape(self, rows: int, width: int) -> tuple[int, ...]:
        return (rows,) if self.name == "rowwise_adagrad" else (rows, width)


class Schedule(NamedTuple):
    """Scalars on the tables' device, so that a CUDA graph sees them change."""

    lr: torch.Tensor
    steps: torch.Tensor  # before this one
    seed: torch.Tensor
    skipped_steps: torch.Tensor


def validate_optimizer(
    name: str | None, eps: float, betas: Any, weight_decay: float, decay_mode: str, stochastic_rounding: bool
) -> Optimizer:
    check_choice("optimizer", name, (*STATE_NAMES, "none"))
    check_choice("weight_decay_mode", decay_mode, ("l2", "decoupled"))
    check_flag("stochastic_rounding", stochastic_rounding)
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, not {betas!r}")
    name, weight_decay = None if name == "none" else name, validate_number("weight_decay", weight_decay)
    if name is None and weight_decay:
        raise ValueError("weight_decay: with optimizer=None, give it to the optimizer that takes the step")
    return Optimizer(
        name,
        validate_number("eps", eps),
        (validate_number("betas[0]", betas[0], below=1), validate_number("betas[1]", betas[1], below=1)),
        weight_decay,
        decay_mode,
        bool(stochastic_rounding),
    )


def validate_number(name: str, value: Any, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        raise ValueError(
            f"{name} must be at least 0 and {'finite' if below == math.inf else f'below {below}'}, not {value}"
        )
    return float(value)
