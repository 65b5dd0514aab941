"""The tensors that a module keeps, as torch modules, so that `state_dict` and `.to()` reach them."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
COUNTERS = ("bad_lookups", "skipped_steps")  # for the user to read, and in no state dict
SCALARS = {"lr": torch.float64} | dict.fromkeys(("steps", "seed", *COUNTERS), torch.int64)
Conversion = Callable[[torch.Tensor], torch.Tensor]


class TensorList(torch.nn.Module):
    """One tensor per table, named by its number."""

    def __init__(self, tensors: Iterable[torch.Tensor], trainable: bool = False) -> None:
        super().__init__()
        for number, tensor in enumerate(tensors):
            if trainable:
                self.register_parameter(str(number), torch.nn.Parameter(tensor))
            else:
                self.register_buffer(str(number), tensor)

    def tensors(self) -> list[Any]:
        return [*self._parameters.values(), *self._buffers.values()]


class State(torch.nn.Module):
    """All but the tables. It moves with its model but keeps its types: 16 bits cannot hold sums of squares."""

    lr: torch.Tensor
    steps: torch.Tensor
    seed: torch.Tensor
    bad_lookups: torch.Tensor
    skipped_steps: torch.Tensor
    lr_is_managed = False  # by the user, who has set the module's `lr`

    def __init__(self, states: dict[str, TensorList], lr: float, seed: int, device: torch.device) -> None:
        super().__init__()
        for name, state in states.items():
            self.add_module(name, state)
        self.register_buffer("lr", torch.tensor(lr, dtype=torch.float64, device=device))
        self.register_buffer("steps", torch.tensor(0, device=device))
        self.register_buffer("seed", torch.tensor(seed, device=device))
        self._place_counters()
        self.host_lr = lr  # so that reading it does not wait for the GPU
        self.chosen_lr = lr  # the user's, whatever a scheduler or a loaded state has made of it since

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"chosen_lr": state["host_lr"], **state})
        self._place_counters()

    def set_lr(self, lr: float) -> None:
        self.lr.fill_(lr)
        self.host_lr = lr

    def lists(self) -> dict[str, Any]:
        return self._modules

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.host_lr = float(self.lr)
        self._place_counters()  # `assign=True` can change the device

    def _place_counters(self) -> None:
        for name in COUNTERS:
            count = getattr(self, name, torch.tensor(0, device="cpu"))
            self.register_buffer(name, count.to(self.steps.device), persistent=False)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        def keeping_type(tensor: torch.Tensor) -> torch.Tensor:
            trial = fn(tensor.new_empty(0))
            return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

        return super()._apply(keeping_type, recurse)


def check_usable(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """For a tensor that has been swapped for another, as `load_state_dict(assign=True)` does."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} of shape {shape} on {device}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    if not tensor.is_contiguous() or (tensor.is_cuda and tensor.data_ptr() % 16):
        raise ValueError(f"{name} must be contiguous and start on a multiple of 16 bytes: give it a clone")
