"""The tables' gradient between backward and the step. It is never summed into a tensor: the update does that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelproof._utils import torch_internals
from kernelproof.tbe.batch import Batch, merge
from kernelproof.tbe.layout import Layout

OVERFLOW = 2.0**64  # from here a square is infinite in fp32, so a gradient counts as non-finite


class OutputGrad(NamedTuple):
    """The gradient of one forward's output, with its batch."""

    batch: Batch
    grad: torch.Tensor  # of its output
    version: int  # of `grad`, which is kept and not copied
    segments: Any  # its sorted lookups, if any: a `Sorter` until the engine has accepted it, and then `Segments`

    def unshared(self) -> "OutputGrad":
        """With a copy of `grad` if another tensor has its memory, as a parameter's gradient or a graph's buffer may.

        Neither `GradScaler` nor a replay would show in its version.
        """
        if not torch_internals.shares_storage(self.grad):
            return self
        self.require_unchanged()
        return self._replace(grad=self.grad.clone(), version=0)

    def require_unchanged(self) -> None:
        if torch_internals.version_counter(self.grad) != self.version:
            raise RuntimeError("the output's gradient was changed in place before the tables could take their step")


class Gradient:
    """The sum of its `output_grads`, times a factor. The factor stays on the device, and NaN there means "no step"."""

    def __init__(self, one: torch.Tensor, captured: bool) -> None:
        self.captured = captured  # so each replay of a CUDA graph fills its tensors anew
        self.output_grads: list[OutputGrad] = []
        self._factor = one
        self._inverse_loss_scale: torch.Tensor | None = None
        self._scaled = False

    def factor(self) -> torch.Tensor:
        return self._factor if self._inverse_loss_scale is None else self._factor * self._inverse_loss_scale

    def reopen(self) -> torch.Tensor:
        """Prepares for more gradients, and returns the factor, which is then 1 or NaN."""
        if self._scaled:  # what was done to the earlier gradients must not reach the new ones
            factor = self.factor()
            self.output_grads = [
                each._replace(grad=each.grad.float() * factor, version=0) for each in self._unchanged_output_grads()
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

    def merged(self, layout: Layout, sort: Callable[[Batch], Any]) -> OutputGrad | None:
        """All the lookups as one sorted batch, since a row is stepped once. None if there are none."""
        if not (output_grads := self._unchanged_output_grads()):
            return None
        output_grad = output_grads[0]
        if len(output_grads) > 1:
            batch, grad = merge(layout, [each.batch for each in output_grads], [each.grad for each in output_grads])
            output_grad = OutputGrad(batch, grad, torch_internals.version_counter(grad), None)
        if not self.captured:
            output_grads[:] = [output_grad]  # before the sort, which can use the parts' memory
        if output_grad.segments is None:
            output_grad = output_grad._replace(segments=sort(output_grad.batch))
        if not self.captured:
            output_grads[:] = [output_grad]
        return output_grad

    def stepped(self) -> None:
        if self.captured:  # the next replay's loss has a scale of its own
            self._inverse_loss_scale = None

    def move(self, device: torch.device) -> None:
        if device != self._factor.device:
            self.output_grads = [
                OutputGrad(each.batch.copy(device), each.grad.to(device), 0, None)
                for each in self._unchanged_output_grads()
            ]
            self._factor = self._factor.to(device)
            if self._inverse_loss_scale is not None:
                self._inverse_loss_scale = self._inverse_loss_scale.to(device)

    def _unchanged_output_grads(self) -> list[OutputGrad]:
        for output_grad in self.output_grads:
            output_grad.require_unchanged()
        return self.output_grads
