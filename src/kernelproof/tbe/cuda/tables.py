"""The GPU path: which kernels run, in what order and on which stream."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence

import torch

from kernelproof.gpu import streams
from kernelproof.tbe.batch import Batch
from kernelproof.tbe.cuda.descriptors import table_structs
from kernelproof.tbe.cuda.finite import FiniteChecker
from kernelproof.tbe.cuda.forward import ForwardLauncher
from kernelproof.tbe.cuda.sort import Plan, Segments, Sorter
from kernelproof.tbe.cuda.update import Updater
from kernelproof.tbe.layout import Layout
from kernelproof.tbe.reference import RowGradients
from kernelproof.tbe.training.gradient import OutputGrad
from kernelproof.tbe.update_rule import Optimizer, Schedule

# A kernel still in the queue may yet write to a flag, so the memory of one is never used for anything else.
_spare_flags: list[torch.Tensor] = []
_SUM = Optimizer("sgd")  # for passes that only add up each row's gradients


class GpuTables:
    """Has the methods of `reference.TorchTables`."""

    def __init__(
        self, layout: Layout, weights: Sequence[torch.Tensor], states: Sequence[Sequence[torch.Tensor]],
        optimizer: Optimizer,
    ) -> None:  # fmt: skip
        self._layout, self._device = layout, weights[0].device
        self._tensors = weights, states  # the structs hold only their addresses
        stream = streams.current_stream(self._device)
        self._plan = Plan(layout, table_structs(layout, weights, states), stream)
        self._forward = ForwardLauncher(layout, weights, stream)
        if optimizer.name is None:
            self._updater = Updater(self._plan, stream, torch.float32, _SUM)
        else:
            self._updater = Updater(self._plan, stream, weights[0].dtype, optimizer)
        self._checker = FiniteChecker(layout, self._device)
        self._norms: dict[float, Updater] = {}  # by order
        self._unread_total = stream.empty(1, torch.int64)
        self._flag = _spare_flags.pop() if _spare_flags else stream.pinned(1, torch.int32)
        _on_host(self._flag).value = 0
        weakref.finalize(self, _spare_flags.append, self._flag)

    def forward(
        self, batch: Batch, dtype: torch.dtype, error_count: torch.Tensor | None, sort_threshold: int | None,
        copying: bool,
    ) -> tuple[torch.Tensor, Sorter | None, bool]:  # fmt: skip
        """With an `error_count` to add to, the host does not wait, and learns of bounds errors in a later call."""
        stream = streams.current_stream(self._device)
        out = torch.empty(batch.out_shape(self._layout), dtype=dtype, device=self._device)
        sorter = checked = None
        with stream.selected():
            if error_count is not None:
                errors = error_count, self._flag
            elif stream.is_capturing():
                raise RuntimeError('bounds_check="raise" waits for the GPU, so a CUDA graph needs "warn"')
            else:  # a flag of its own, as other threads may be calling
                errors = self._unread_total, stream.pinned(1, torch.int32).zero_()
            if sort_threshold is None or not batch.indices.numel():
                self._forward.forward(stream, batch, out, errors)
            else:
                sorter = Sorter(stream, self._plan, batch, sort_threshold, copying)
                beside = stream.fork()
                try:
                    self._forward.forward(stream, batch, out, errors)
                    sorter.gather(beside, errors[1])
                    checked = beside.record_event() if error_count is None else None
                finally:
                    stream.join()  # now, so that the caller may reuse the inputs
                try:
                    sorter.sort(beside)
                    sorter.encode(beside)
                finally:
                    if stream.is_capturing():  # the graph may end with this call
                        stream.join()
                    else:
                        sorter.leave_running(beside)
            if error_count is None:
                (checked or stream).synchronize()
                if _on_host(errors[1]).value:
                    stream.synchronize()  # forward sets the flag too, so it must not be freed before
        return out, sorter, bool(_on_host(errors[1]).value)

    def weight_gradient(self, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        stream = streams.current_stream(self._device)
        with stream.selected():
            return self._forward.weight_gradient(stream, batch, grad)

    def gradients(self, batch: Batch, grad: torch.Tensor, threshold: int) -> Iterator[RowGradients]:
        """One step of SGD with a rate of -1, on tables of zeros that have only the rows in use."""
        layout, stream = self._layout, streams.current_stream(self._device)
        distinct, sums = [], []
        with stream.selected():
            sorter = self._sorted(stream, batch, threshold)
            for rows, width, keys in zip(layout.rows, layout.widths, sorter.sorted_keys(), strict=True):
                good = keys[: int(torch.searchsorted(keys, rows))]
                used, ranks = good.unique_consecutive(return_inverse=True)
                good.copy_(ranks)
                distinct.append(used.long())
                sums.append(grad.new_zeros(len(used), width, dtype=torch.float32))
            sorter.encode(stream)
            rate, tables = grad.new_full((), -1, dtype=torch.float32), table_structs(layout, sums, [()] * len(sums))
            self._updater.update(stream, tables, sorter.segments, _aligned(grad), (-rate, rate, rate, rate), _SUM)
        return zip(distinct, sums, strict=True)

    def new_factor(self, output_grads: Sequence[OutputGrad]) -> torch.Tensor:
        if output_grads and output_grads[0].segments is not None:
            return output_grads[0].segments.factor()
        return torch.ones(1, dtype=torch.float32, device=self._device)

    def accept(self, output_grad: OutputGrad, factor: torch.Tensor, copying: bool) -> OutputGrad:
        """The check runs beside what is left of the sort."""
        stream, (batch, grad, version, sorter) = streams.current_stream(self._device), output_grad
        with stream.selected():
            self._checker.check(stream, batch, _aligned(grad), factor)
            segments = sorter and sorter.finish(stream)
        if copying and sorter and sorter.copies:
            indices, offsets = sorter.copies
            batch = Batch(indices, offsets, None if batch.weights is None else batch.weights.clone(), batch.size)
        elif copying:
            batch = batch.copy()
        return OutputGrad(batch, grad, version, segments)

    def sort(self, batch: Batch, threshold: int) -> Segments:
        stream = streams.current_stream(self._device)
        with stream.selected():
            sorter = self._sorted(stream, batch, threshold)
            sorter.encode(stream)
        return sorter.segments

    def norm(self, output_grad: OutputGrad, threshold: int, factor: torch.Tensor, order: float) -> torch.Tensor:
        stream, segments = streams.current_stream(self._device), output_grad.segments
        if order not in self._norms:
            self._norms[order] = Updater(self._plan, stream, torch.float32, _SUM, order)
        norms, grad = torch.zeros_like(segments.sources, dtype=torch.float32), _aligned(output_grad.grad)
        with stream.selected():
            self._norms[order].update(stream, self._plan.tables, segments, grad, (factor,) * 4, _SUM, norms)
        return torch.linalg.vector_norm(norms, order, dtype=torch.float64).float()

    def update(
        self,
        output_grad: OutputGrad | None,
        threshold: int,
        factor: torch.Tensor,
        optimizer: Optimizer,
        schedule: Schedule,
    ) -> None:
        stream = streams.current_stream(self._device)
        with stream.selected():
            if output_grad is not None:
                scalars, grad = (factor, *schedule[:3]), _aligned(output_grad.grad)
                self._updater.update(stream, self._plan.tables, output_grad.segments, grad, scalars, optimizer)
            self._checker.count(stream, factor, schedule)

    def _sorted(self, stream: streams.Stream, batch: Batch, threshold: int) -> Sorter:
        sorter = Sorter(stream, self._plan, batch, threshold)
        sorter.gather(stream, self._flag)
        sorter.sort(stream)
        return sorter


def _aligned(grad: torch.Tensor) -> torch.Tensor:
    return grad.clone() if grad.data_ptr() % 16 else grad


def _on_host(flag: torch.Tensor) -> ctypes.c_int32:
    return ctypes.c_int32.from_address(flag.data_ptr())
