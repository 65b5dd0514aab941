"""The tables' gradient between backward and the step. It is never summed into a tensor: the update does that."""

from typing import Any, NamedTuple

import torch

from kernelproof.tbe.batch import Batch, merge
from kernelproof.tbe.layout import Layout

OVERFLOW = 2.0**64  # from here a square is infinite in fp32, so a gradient counts as non-finite


class Delivery(NamedTuple):
    """One forward's share of a step."""

    batch: Batch
    grad: torch.Tensor  # of its output
    version: int  # of `grad`, which is kept and not copied
    runs: Any  # its sorted lookups, if any: a `Sorter` until the engine has accepted it, and then `Runs`

    def require_unchanged(self) -> None:
        if self.grad._version != self.version:
            raise RuntimeError("the output's gradient was changed in place before the tables could take their step")


class Gradient:
    """The sum of its deliveries, times a factor. The factor stays on the device, and NaN there means "no step"."""

    def __init__(self, one: torch.Tensor) -> None:
        self.deliveries: list[Delivery] = []
        self._factor = one
        self._inverse_loss_scale: torch.Tensor | None = None
        self._scaled = False

    def factor(self) -> torch.Tensor:
        return self._factor if self._inverse_loss_scale is None else self._factor * self._inverse_loss_scale

    def reopen(self) -> torch.Tensor:
        """Prepares for more deliveries, and returns the factor, which is then 1 or NaN."""
        if self._scaled:  # what was done to the earlier deliveries must not reach the new ones
            factor = self.factor()
            self.deliveries = [
                each._replace(grad=each.grad.float() * factor, version=0) for each in self._unchanged_deliveries()
            ]
            self._factor, self._inverse_loss_scale, self._scaled = factor * 0 + 1, None, False
        return self._factor

    def scale(self, by: torch.Tensor | float) -> None:
        self._factor.mul_(by.reshape(()).to(self._factor.device) if isinstance(by, torch.Tensor) else by)
        self._scaled = True

    def unscale(self, inverse_loss_scale: torch.Tensor) -> None:
        """Counts once: `GradScaler` repeats it for each optimizer that holds the parameter, and checks with 1."""
        new, old = inverse_loss_scale.reshape(()).to(self._factor.device), self._inverse_loss_scale
        self._inverse_loss_scale, self._scaled = new if old is None else torch.where(new == 1, old, new), True

    def merged(self, layout: Layout) -> Delivery | None:
        """All the lookups as one batch, since a row is stepped once. None if there are none."""
        deliveries = self._unchanged_deliveries()
        if len(deliveries) > 1:
            batch, grad = merge(layout, [each.batch for each in deliveries], [each.grad for each in deliveries])
            self.deliveries = [Delivery(batch, grad, grad._version, None)]
        return self.deliveries[0] if deliveries else None

    def move(self, device: torch.device) -> None:
        if device != self._factor.device:
            self.deliveries = [
                Delivery(each.batch.copy(device), each.grad.to(device), 0, None)
                for each in self._unchanged_deliveries()
            ]
            self._factor = self._factor.to(device)
            if self._inverse_loss_scale is not None:
                self._inverse_loss_scale = self._inverse_loss_scale.to(device)

    def _unchanged_deliveries(self) -> list[Delivery]:
        for delivery in self.deliveries:
            delivery.require_unchanged()
        return self.deliveries
