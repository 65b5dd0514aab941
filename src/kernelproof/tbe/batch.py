"""One call's lookups, in FBGEMM's layout: bag b of feature f starts at `indices[offsets[f * size + b]]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernelproof._utils.arrays import Array, as_tensor
from kernelproof.tbe.layout import Layout

MAX_COUNT = 2**31 - 2**20  # of lookups or bags: the kernels count in 32 bits, and look a little ahead


class Batch(NamedTuple):
    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None  # per sample, in fp32
    size: int  # bags per feature

    def out_shape(self, layout: Layout) -> tuple[int, int]:
        return self.size if layout.pooled else self.indices.numel(), layout.out_width

    def copy(self, device: torch.device | None = None) -> "Batch":
        indices, offsets, weights = (part if part is None else part.to(device, copy=True) for part in self[:3])
        return Batch(indices, offsets, weights, self.size)  # type: ignore[arg-type]


def validate_batch(layout: Layout, device: torch.device, indices: Array, offsets: Array, weights: Array) -> Batch:
    """Checks all that can be checked without reading the values."""
    indices, offsets = _integers("indices", indices, device), _integers("offsets", offsets, device)
    n, features = indices.numel(), len(layout.feature_tables)
    size, spare = divmod(offsets.numel() - 1, features)
    if spare or size < 0:
        raise ValueError(
            f"offsets must have an entry for each bag of each of the {features} features and one for the end, "
            f"not {offsets.numel()} entries"
        )
    if n and not size:
        raise ValueError(f"offsets has no bag for the {n:,} indices: its last entry must mark the end of the last bag")
    if weights is not None:
        weights = _vector("per_sample_weights", weights, device)
        if not layout.pooled:
            raise ValueError('per_sample_weights needs pooling "sum" or "mean"')
        if not weights.is_floating_point():
            raise TypeError(f"per_sample_weights must be floating-point numbers, not {weights.dtype}")
        if weights.numel() != n:
            raise ValueError(f"per_sample_weights has {weights.numel():,} entries for {n:,} indices")
        weights = weights.float()
    check_limits(layout, n, size)
    return Batch(indices, offsets, weights, size)


def check_limits(layout: Layout, n: int, size: int) -> None:
    if n > MAX_COUNT:
        raise ValueError(f"indices: a step takes at most {MAX_COUNT:,} lookups, not {n:,}")
    # The sort carries each gradient's place in 32 bits.
    most = MAX_COUNT // max(layout.out_width // layout.unit, len(layout.feature_tables))
    if size > most:
        raise ValueError(f"offsets: with these tables a step takes at most {most:,} bags per feature, not {size:,}")


def _vector(name: str, array: Array, device: torch.device) -> torch.Tensor:
    if isinstance(array, torch.Tensor) and array.layout == torch.strided:
        tensor = array.clone() if torch.is_grad_enabled() and _may_be_shared(array, device) else array
    else:
        tensor = as_tensor(array, name).clone()
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(tensor.shape)}")
    return (tensor if tensor.device == device else tensor.to(device)).contiguous()


def _may_be_shared(tensor: torch.Tensor, device: torch.device) -> bool:
    """With another library, which could refill it before backward without autograd noticing.

    On the host any tensor can be. On a GPU, torch marks the memory that it has borrowed as not resizable.
    """
    return tensor.device == device and not (tensor.is_cuda and tensor.untyped_storage().resizable())


def _integers(name: str, array: Array, device: torch.device) -> torch.Tensor:
    tensor = _vector(name, array, device)
    if tensor.dtype in (torch.int32, torch.int64):
        return tensor
    if tensor.numel():  # an empty list has no type of its own
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    return tensor.long()


def offsets_are_monotonic(batch: Batch) -> torch.Tensor:
    """If they do not, or leave the indices, some lookups have no one bag, and the batch gives no gradient."""
    offsets = batch.offsets
    return (offsets[0] >= 0) & (offsets[-1] <= batch.indices.numel()) & (offsets[1:] >= offsets[:-1]).all()


def invalid_bags(offsets: torch.Tensor, n: int) -> torch.Tensor:
    """For each bag, whether its offsets are no range of the `n` indices."""
    return (offsets[:-1] < 0) | (offsets[1:] < offsets[:-1]) | (offsets[1:] > n)


def raise_bounds_error(layout: Layout, batch: Batch) -> None:
    offsets, n = batch.offsets.long(), batch.indices.numel()
    if not batch.size:
        raise IndexError(f"offsets[0] must be 0, not {int(offsets[0])}")

    def owner(bag: int) -> str:
        feature, sample = divmod(bag, batch.size)
        return f"table {layout.feature_tables[feature]} (feature {feature}, bag {sample})"

    for bag in invalid_bags(offsets, n).nonzero()[:1, 0].tolist():
        raise IndexError(
            f"offsets[{bag}] and offsets[{bag + 1}] are {int(offsets[bag])} and {int(offsets[bag + 1])}, "
            f"which is no range of the {n} indices, in {owner(bag)}"
        )
    if offsets[0] != 0:
        raise IndexError(f"offsets[0] must be 0, not {int(offsets[0])}, in {owner(0)}")
    if offsets[-1] != n:
        raise IndexError(
            f"offsets[{len(offsets) - 1}] must be the number of indices, {n}, not {int(offsets[-1])}, "
            f"in {owner(len(offsets) - 2)}"
        )
    bounds = offsets[:: batch.size].tolist()
    for table, begin, end in zip(layout.feature_tables, bounds, bounds[1:], strict=False):
        indices, rows = batch.indices[begin:end], layout.rows[table]
        for position in (((indices < 0) | (indices >= rows)).nonzero()[:1, 0] + begin).tolist():
            bag = int(torch.searchsorted(offsets, position, right=True)) - 1
            raise IndexError(
                f"indices[{position}] is {int(batch.indices[position])}, outside the {rows} rows of {owner(bag)}"
            )


def merge(layout: Layout, batches: Sequence[Batch], grads: Sequence[torch.Tensor]) -> tuple[Batch, torch.Tensor]:
    """One batch with every batch's bags, and its gradient, for one optimizer step. The host does not wait."""
    device, features = grads[0].device, len(layout.feature_tables)
    n, size = sum(batch.indices.numel() for batch in batches), sum(batch.size for batch in batches)
    check_limits(layout, n, size)
    usable = [batch.offsets.long() * offsets_are_monotonic(batch) for batch in batches]
    lengths = torch.cat([offsets.diff().view(features, -1) for offsets in usable], 1)
    merged_offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))

    # Lookups in no bag all go to one spare place.
    indices = torch.zeros(n + 1, dtype=torch.int64, device=device)
    weighted = any(batch.weights is not None for batch in batches)
    weights = torch.ones(n + 1, dtype=torch.float32, device=device) if weighted else None
    grad = torch.cat(list(grads)) if layout.pooled else grads[0].new_zeros(n + 1, layout.out_width)
    first_bag = 0
    for batch, offsets, batch_grad in zip(batches, usable, grads, strict=True):
        bounds, places = offsets[:: batch.size].contiguous(), torch.arange(batch.indices.numel(), device=device)
        shifts = merged_offsets[first_bag:-1:size] - bounds[:-1]
        outside = (places < bounds[0]) | (places >= bounds[-1])
        places += shifts[torch.searchsorted(bounds[1:-1], places, right=True)]
        places.masked_fill_(outside, n)
        indices.scatter_(0, places, batch.indices.long())
        if weights is not None and batch.weights is not None:
            weights.scatter_(0, places, batch.weights)
        if not layout.pooled:
            grad.index_copy_(0, places, batch_grad)
        first_bag += batch.size
    merged = Batch(indices[:n], merged_offsets, None if weights is None else weights[:n], size)
    return merged, grad if layout.pooled else grad[:n]
