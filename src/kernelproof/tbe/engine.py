"""Runs a module's forward and its optimizer step, on whichever device its tensors are now."""

import warnings
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from kernelproof._utils import torch_internals
from kernelproof._utils.validation import check_choice
from kernelproof.gpu.device import resolve_device
from kernelproof.gpu.ranks import Ranks
from kernelproof.tbe.batch import Batch, raise_bounds_error
from kernelproof.tbe.layout import Layout
from kernelproof.tbe.reference import TorchTables
from kernelproof.tbe.storage import DTYPES, SCALARS, State, TensorList, check_usable
from kernelproof.tbe.training import hooks
from kernelproof.tbe.training.gradient import Gradient, OutputGrad
from kernelproof.tbe.update_rule import Optimizer, Schedule

if TYPE_CHECKING:
    from kernelproof.tbe.cuda.tables import GpuTables


_NO_REPLAYED_SUMS = (
    "each replay of a captured backward replaces the tables' gradient, and cannot add to it: call "
    "zero_grad(set_to_none=True) before capturing, and do not zero the gradient between replays"
)


def has_kernels(device: torch.device) -> bool:
    return resolve_device(device).type == "cuda"


@dataclass(eq=False)
class Engine:
    layout: Layout
    optimizer: Optimizer
    output_dtype: torch.dtype
    weights: TensorList
    state: State
    bounds_check: str
    run_threshold: int
    sort_in_forward: bool
    step_in_backward: bool | None = None
    sparse: bool = True

    def __post_init__(self) -> None:
        self.open_steps: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by backward pass
        modules = self.weights, *self.state.modules()
        self._holders: list[Any] = [
            holder for module in modules for holder in (module._parameters, module._buffers) if holder
        ]
        self._backend: Any = None
        self._addresses: list[int] = []
        self._warned, self.steps_taken, self.gradients_dropped = False, 0, 0
        self.gradient: Gradient | None = None
        self.history = hooks.History()
        self.ranks = Ranks()  # that share the tables, and so skip a step together

    @property
    def collects(self) -> bool:
        return self.step_in_backward is False

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy has other addresses."""
        return Engine, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def backend(self) -> "TorchTables | GpuTables":
        """Kernels know the tensors by address, so this looks each time whether any has been moved or replaced."""
        addresses = list(map(torch.Tensor.data_ptr, chain.from_iterable(map(dict.values, self._holders))))
        if addresses != self._addresses:
            weights, states = self.weights.tensors(), [state.tensors() for state in self.state.lists().values()]
            self._check(weights)
            kind: Any = TorchTables
            if has_kernels(weights[0].device):
                from kernelproof.tbe.cuda.tables import GpuTables as kind  # imports Triton
            by_table = [[state[table].detach() for state in states] for table in range(len(weights))]
            self._backend = kind(self.layout, [table.detach() for table in weights], by_table, self.optimizer)
            self._schedule = Schedule(self.state.lr, self.state.steps, self.state.seed, self.state.skipped_steps)
            self._addresses = addresses
        return self._backend

    def version(self) -> int:
        """Rises when the tables are stepped or written to."""
        return self.steps_taken + sum(map(torch_internals.version_counter, self.weights.tensors()))

    def require_version(self, version: int) -> None:
        if version != self.version():
            raise RuntimeError(
                "per_sample_weights: their gradient needs the tables of their forward, which have changed"
            )

    def release(self) -> None:
        """Lets go of the tensors, so that their memory is freed as they are converted."""
        self._backend, self._addresses = None, []

    def forward(self, batch: Batch, training: bool) -> tuple[torch.Tensor, Any]:
        strict = self.bounds_check == "raise"
        if not batch.size:
            if strict and batch.offsets[0] != 0:
                raise_bounds_error(self.layout, batch)
            return batch.indices.new_empty(batch.out_shape(self.layout), dtype=self.output_dtype), None
        sorting = training and self.sort_in_forward and self.optimizer.name is not None
        out, segments, out_of_bounds = self.backend().forward(
            batch,
            self.output_dtype,
            None if strict else self.state.bad_lookups,
            self.run_threshold if sorting else None,
            self.collects,
        )
        if out_of_bounds and strict:
            raise_bounds_error(self.layout, batch)
        elif out_of_bounds:
            self.warn_of_bounds_errors("TableBatchedEmbeddingBag")
        return out, segments

    def warn_of_bounds_errors(self, module: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{module} has skipped lookups whose index or offsets were out of range. "
                '`bad_lookups` counts them, and bounds_check="raise" names the first.',
                RuntimeWarning,
                stacklevel=3,
            )

    def weight_gradient(self, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        if not batch.indices.numel():
            return grad.new_zeros(0, dtype=torch.float32)
        return self.backend().weight_gradient(batch, grad)

    def table_gradients(self, batch: Batch, grad: torch.Tensor) -> list[torch.Tensor]:
        """For optimizer=None. The host waits."""
        tables = self.weights.tensors()
        if batch.indices.numel():
            found = self.backend().gradients(batch, grad, self.run_threshold)
        else:
            found = ((batch.indices.long(), table[:0]) for table in tables)
        gradients = [(rows, sums.to(table.dtype)) for table, (rows, sums) in zip(tables, found, strict=True)]
        bad = ~torch.stack([sums.isfinite().all() for _, sums in gradients]).all()
        if self.ranks.sum(bad.int()):
            hooks.record_non_finite(self)
            if not bad:  # another rank's is, and every rank's scaler and optimizer must act alike
                gradients = [(grad.new_zeros(1, dtype=torch.int64), table[:1] * torch.nan) for table in tables]
        sparse = [
            torch_internals.sparse_rows(rows, sums, table.shape)
            for table, (rows, sums) in zip(tables, gradients, strict=True)
        ]
        return sparse if self.sparse else [gradient.to_dense() for gradient in sparse]

    def receive(self, output_grads: list[OutputGrad]) -> None:
        """Takes a backward pass's gradients, and either keeps them for `step` or steps at once."""
        backend = self._checked_backend()
        output_grads = [output_grad for output_grad in output_grads if output_grad.batch.indices.numel()]
        if self.collects:
            output_grads = [output_grad.unshared() for output_grad in output_grads]
        captured = self.collects and self._is_capturing()
        gradient = self.gradient or Gradient(backend.new_factor(output_grads), captured)
        if captured and not gradient.captured:
            raise RuntimeError(_NO_REPLAYED_SUMS)
        factor = gradient.reopen()
        # A gradient that is kept needs its own batches, since the caller may refill them before the step.
        gradient.output_grads += [backend.accept(output_grad, factor, self.collects) for output_grad in output_grads]
        if self.ranks.size > 1:
            factor.add_(self.ranks.sum(factor * 0))  # one rank's NaN becomes every rank's
        if self.collects:
            self.gradient = gradient
        else:
            self._step(gradient)

    def zero_gradient(self, in_place: bool = False) -> None:
        if in_place and self.gradient is not None and self.gradient.captured and not self._is_capturing():
            raise RuntimeError(_NO_REPLAYED_SUMS)
        self.gradients_dropped += not in_place
        self.gradient, self.history.passes_at_zero_grad = None, self.history.passes

    @torch.no_grad()
    def gradient_norm(self, order: float) -> torch.Tensor:
        """Of the collected gradient, over all ranks. NaN if it is not finite."""
        if self.gradient is None:
            return self.state.steps.new_zeros((), dtype=torch.float32)
        if not order > 0:
            raise ValueError(f"the order of the tables' gradient norm must be above 0, not {order}")
        backend, factor = self._checked_backend(), self.gradient.factor()
        norm, output_grad = factor[0] * 0, self._sorted(self.gradient)
        if output_grad is not None:
            norm += backend.norm(output_grad, self.run_threshold, factor, order)
        return torch.linalg.vector_norm(self.ranks.gather(norm), order) if self.ranks.size > 1 else norm

    def step(self) -> None:
        """With the collected gradient, which stays until it is zeroed."""
        if self.gradient is not None:
            self._step(self.gradient)
            self.gradient.stepped()

    def configure(self, optimizer: Optimizer) -> None:
        if optimizer.decay != self.optimizer.decay:  # the kernels are compiled for it
            self.release()
        self.optimizer = optimizer

    def _checked_backend(self) -> "TorchTables | GpuTables":
        return self._backend or self.backend()  # forward has looked at the addresses

    def _step(self, gradient: Gradient) -> None:
        output_grad = self._sorted(gradient)
        self.steps_taken += 1
        self._checked_backend().update(
            output_grad, self.run_threshold, gradient.factor(), self.optimizer, self._schedule
        )

    def _sorted(self, gradient: Gradient) -> OutputGrad | None:
        return gradient.merged(self.layout, lambda batch: self._checked_backend().sort(batch, self.run_threshold))

    def _is_capturing(self) -> bool:
        return self.state.steps.is_cuda and torch.cuda.is_current_stream_capturing()

    def _check(self, weights: list[torch.Tensor]) -> None:
        dtype, device = weights[0].dtype, self.state.steps.device
        check_choice("the tables' dtype", dtype, DTYPES)
        for name, wanted_type in SCALARS.items():
            check_usable(f"state.{name}", getattr(self.state, name), (), wanted_type, device)
        for table, shape in enumerate(self.layout.shapes):
            check_usable(f"weights.{table}", weights[table], shape, dtype, device)
            for name, state in self.state.lists().items():
                tensor, wanted = getattr(state, str(table)), self.optimizer.state_shape(*shape)
                check_usable(f"state.{name}.{table}", tensor, wanted, torch.float32, device)
