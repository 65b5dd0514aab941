"""The right answer in plain torch, and the CPU path. Sums and updates are in fp32, whatever the tables' type."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kernelproof.tbe.batch import Batch, invalid_bags, offsets_are_monotonic
from kernelproof.tbe.layout import Layout
from kernelproof.tbe.training.gradient import OVERFLOW, OutputGrad
from kernelproof.tbe.update_rule import Optimizer, Schedule

ELEMENTS_AT_ONCE = 2**22  # of gathered rows
RowGradients = tuple[torch.Tensor, torch.Tensor]  # a table's distinct rows in rising order, and their gradients


class _Lookups(NamedTuple):
    places: torch.Tensor  # in the indices
    rows: torch.Tensor
    targets: torch.Tensor  # rows of the output
    scales: torch.Tensor  # as a column


class TorchTables:
    """`GpuTables` has the same methods. Its forward may also sort, and its update then takes the result."""

    def __init__(
        self, layout: Layout, weights: Sequence[torch.Tensor], states: Sequence[Sequence[torch.Tensor]],
        optimizer: Optimizer,
    ) -> None:  # fmt: skip
        self._layout, self._weights, self._states = layout, weights, states

    def forward(
        self, batch: Batch, dtype: torch.dtype, error_count: torch.Tensor | None, sort_threshold: int | None,
        copying: bool,
    ) -> tuple[torch.Tensor, None, bool]:  # fmt: skip
        """The output, the sorted lookups if any, and whether a bounds error has been seen."""
        layout = self._layout
        out = torch.zeros(batch.out_shape(layout), dtype=torch.float32, device=batch.indices.device)
        starts, ends, errors = bag_bounds(layout, batch)
        errors += int((ends - starts).sum())
        for feature, table in enumerate(layout.feature_tables):
            for part in self._lookups(batch, feature, starts, ends):
                values = self._weights[table][part.rows].float() * part.scales
                self._columns(out, feature).index_add_(0, part.targets, values)
                errors -= len(part.rows)
        if error_count is not None:
            error_count += errors
        return out.to(dtype), None, errors > 0

    def weight_gradient(self, batch: Batch, grad: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(batch.indices, dtype=torch.float32)
        starts, ends, _ = bag_bounds(self._layout, batch)
        for feature, table in enumerate(self._layout.feature_tables if offsets_are_monotonic(batch) else ()):
            for part in self._lookups(batch._replace(weights=None), feature, starts, ends):
                products = self._weights[table][part.rows].float() * self._columns(grad, feature)[part.targets].float()
                result[part.places] = (products * part.scales).sum(1)
        return result

    def gradients(self, batch: Batch, grad: torch.Tensor, threshold: int) -> Iterator[RowGradients]:
        starts, ends, _ = bag_bounds(self._layout, batch)
        by_table: list[list[int]] = [[] for _ in self._weights]
        for feature, table in enumerate(self._layout.feature_tables if offsets_are_monotonic(batch) else ()):
            by_table[table].append(feature)
        for features, width in zip(by_table, self._layout.widths, strict=True):
            parts = [(feature, part) for feature in features for part in self._lookups(batch, feature, starts, ends)]
            distinct = torch.cat([batch.indices[:0].long(), *(part.rows for _, part in parts)]).unique()
            sums = torch.zeros(len(distinct), width, dtype=torch.float32, device=grad.device)
            for feature, part in parts:
                values = self._columns(grad, feature)[part.targets].float() * part.scales
                sums.index_add_(0, torch.searchsorted(distinct, part.rows), values)
            yield distinct, sums

    def new_factor(self, output_grads: Sequence[OutputGrad]) -> torch.Tensor:
        return self._weights[0].new_ones(1, dtype=torch.float32)

    def accept(self, output_grad: OutputGrad, factor: torch.Tensor, copying: bool) -> OutputGrad:
        """Makes `factor` NaN if the gradient is not finite. With `copying`, the result has a batch of its own."""
        if not self._is_usable(output_grad.batch, output_grad.grad):
            factor.fill_(torch.nan)
        return output_grad._replace(batch=output_grad.batch.copy()) if copying else output_grad

    def sort(self, batch: Batch, threshold: int) -> None:
        return None

    def norm(self, output_grad: OutputGrad, threshold: int, factor: torch.Tensor, order: float) -> torch.Tensor:
        gradients = self.gradients(output_grad.batch, output_grad.grad, threshold)
        norms = [torch.linalg.vector_norm(sums * factor, order, dim=1) for _, sums in gradients]
        return torch.linalg.vector_norm(torch.cat([factor.new_zeros(1), *norms]), order, dtype=torch.float64).float()

    def update(
        self,
        output_grad: OutputGrad | None,
        threshold: int,
        factor: torch.Tensor,
        optimizer: Optimizer,
        schedule: Schedule,
    ) -> None:
        if not _is_finite(factor):
            schedule.skipped_steps.add_(1)
            return
        lr, steps = float(schedule.lr), int(schedule.steps.add_(1))
        if output_grad is None:
            return
        noise = torch.Generator(factor.device).manual_seed(hash((int(schedule.seed), steps)) % 2**63)
        gradients = self.gradients(output_grad.batch, output_grad.grad, threshold)
        for table, states, (rows, sums) in zip(self._weights, self._states, gradients, strict=True):
            found = table[rows].float(), [state[rows] for state in states]
            weights, kept = step(optimizer, lr, steps, *found, sums * factor)
            stochastic = optimizer.stochastic_rounding and table.dtype != torch.float32
            table[rows] = round_stochastically(weights, table.dtype, noise) if stochastic else weights.to(table.dtype)
            for state, values in zip(states, kept, strict=True):
                state[rows] = values

    def _is_usable(self, batch: Batch, grad: torch.Tensor) -> bool:
        """Whether all that reaches a row is finite."""
        if _is_finite(grad) and (batch.weights is None or _is_finite(batch.weights)):
            return True
        starts, ends, _ = bag_bounds(self._layout, batch)
        return all(
            _is_finite(self._columns(grad, feature)[part.targets])
            and (batch.weights is None or _is_finite(batch.weights[part.places]))
            for feature in range(len(starts))
            for part in self._lookups(batch, feature, starts, ends)
        )

    def _columns(self, out: torch.Tensor, feature: int) -> torch.Tensor:
        layout = self._layout
        return out.narrow(1, layout.columns[feature], layout.widths[layout.feature_tables[feature]])

    def _lookups(self, batch: Batch, feature: int, starts: torch.Tensor, ends: torch.Tensor) -> Iterator[_Lookups]:
        """A feature's good lookups, some at a time."""
        layout, table = self._layout, self._layout.feature_tables[feature]
        lengths = ends[feature] - starts[feature]
        bags = torch.repeat_interleave(lengths)
        places = torch.arange(len(bags), device=bags.device) + (ends[feature] - lengths.cumsum(0))[bags]
        rows = batch.indices[places].long()
        good = (rows >= 0) & (rows < layout.rows[table])
        bags, places, rows = bags[good], places[good], rows[good]
        scales = torch.ones_like(rows, dtype=torch.float32) if batch.weights is None else batch.weights[places]
        if layout.pooling == "mean":
            scales /= lengths[bags]
        columns = places, rows, bags if layout.pooled else places, scales[:, None]
        return map(_Lookups, *(column.split(ELEMENTS_AT_ONCE // layout.widths[table]) for column in columns))


def _is_finite(values: torch.Tensor) -> bool:
    return not values.numel() or all(abs(float(end)) < OVERFLOW for end in values.aminmax())


def bag_bounds(layout: Layout, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Starts and ends as [feature, bag], and the errors: invalid bags, which are empty, and lookups in no bag."""
    offsets, n = batch.offsets.long(), batch.indices.numel()
    broken = invalid_bags(offsets, n)
    starts, ends = offsets[:-1] * ~broken, offsets[1:] * ~broken
    errors = int(broken.sum() + starts[0] + (n - ends[-1]) * ~broken[-1])
    if not layout.pooled:  # only the features' bounds matter
        bounds = offsets[:: batch.size, None].clamp(0, n).cummax(0).values
        return bounds[:-1], bounds[1:], errors
    return starts.view(-1, batch.size), ends.view(-1, batch.size), errors


def step(
    optimizer: Optimizer, lr: float, steps: int, w: torch.Tensor, state: list[torch.Tensor], g: torch.Tensor
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """New weights and state for rows `w`, whose summed gradients are `g`."""
    if optimizer.decay == "l2":
        g = g + optimizer.weight_decay * w
    elif optimizer.decay == "decoupled":
        w = w * (1 - lr * optimizer.weight_decay)
    if optimizer.name == "sgd":
        return w - lr * g, []
    if optimizer.name == "rowwise_adagrad":
        state = [state[0] + g.square().mean(1)]
        squares = state[0][:, None]
    elif optimizer.name == "adagrad":
        state = [state[0] + g.square()]
        squares = state[0]
    else:
        first, second = optimizer.betas
        state = [state[0].lerp(g, 1 - first), state[1].lerp(g.square(), 1 - second)]
        g, squares = state[0] / (1 - first**steps), state[1] / (1 - second**steps)
    scale = squares.sqrt() + optimizer.eps
    return w - torch.where(scale == 0, 0, lr / scale) * g, state


def round_stochastically(values: torch.Tensor, dtype: torch.dtype, noise: torch.Generator) -> torch.Tensor:
    """To one of the two neighbours in `dtype`, with the chances that make it right on average."""
    narrow = torch.finfo(dtype)
    _, exponents = values.abs().clamp(min=narrow.smallest_normal).frexp()
    spacing = narrow.eps * (exponents - 1).double().exp2()
    draws = torch.rand(values.shape, generator=noise, dtype=torch.float64, device=values.device)
    return ((values / spacing + draws).floor() * spacing).to(dtype)
