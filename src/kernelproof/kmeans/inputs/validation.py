"""Checks the points, centroids, labels and weights that a caller gives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kernelproof._utils.arrays import Array, Device, Library, as_tensor, export, library_of
from kernelproof.gpu.device import resolve_device
from kernelproof.kmeans.inputs.points import MAX_CLUSTERS, MAX_DIMENSIONS, MAX_ROWS

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_READ_IN_PLACE = _FLOATS | {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_WIDER = {torch.bool: torch.uint8, torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}
WIDE_INTEGERS = frozenset({torch.int64, torch.uint64})


def _by_number(_problem: int, row: int) -> str:
    return f"row {row}"


class ArrayKind(NamedTuple):
    """What an input was, so that results can be the same."""

    library: Library
    device: torch.device
    batched: bool
    first_row: int = 0  # of a chunk, so that errors name the input's row
    name_row: Callable[[int, int], str] = _by_number  # takes the problem and the row

    def numbered(self) -> "ArrayKind":
        """For errors in another argument, whose rows are in no file and no sample."""
        return self._replace(name_row=_by_number)

    def of_rows(self, rows: torch.Tensor) -> "ArrayKind":
        """For errors in a sample of the rows with these numbers [B, M]."""
        return self._replace(name_row=lambda problem, row: self.name_row(problem, int(rows[problem, row])))

    def result(self, tensor: torch.Tensor) -> Array:
        """`tensor` has a batch dimension, which is dropped if the input had none."""
        return export(tensor if self.batched else tensor[0], self.library, self.device)


def validate_values(x: Array, device: Device) -> tuple[torch.Tensor, ArrayKind]:
    """[B, N, d] with a last stride of 1, on the device that will do the work."""
    values = as_points(x)
    check_shape(values.shape)
    kind = ArrayKind(library_of(x), values.device, batched=values.dim() == 3)
    values = values if kind.batched else values.unsqueeze(0)
    check_integer_range(values, kind, "x")
    return readable(values.to(working_device(device, kind))), kind


def as_points(x: Array) -> torch.Tensor:
    """NumPy would stack a list of shards into a batch, and each would get a model of its own."""
    if isinstance(x, Sequence) and any(len(getattr(item, "shape", ())) > 1 for item in x):
        raise ValueError(
            f"x is a {type(x).__name__} of arrays, which has two readings. Pass np.concatenate(x) to cluster all their "
            "rows together, or np.stack(x) to cluster each array apart (for tensors, torch.cat or torch.stack)"
        )
    return as_tensor(x, "x")


def working_device(device: Device, kind: ArrayKind) -> torch.device:
    return resolve_device(kind.device if device is None and kind.device.type == "cuda" else device)


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) not in (2, 3):
        advice = ". Reshape your data to [N, 1] if it has one feature, or [1, d] if it is one point"
        raise ValueError(f"x must be [N, d] or [B, N, d], not {list(shape)}{advice if len(shape) == 1 else ''}")
    if shape[-1] == 0:
        raise ValueError(f"x has 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required.")
    if shape[-1] > MAX_DIMENSIONS:
        raise ValueError(f"x has {shape[-1]:,} features, and the limit is {MAX_DIMENSIONS:,}")
    if shape[-2] > MAX_ROWS:
        raise ValueError(f"x has {shape[-2]:,} rows, and the limit is {MAX_ROWS:,}")


def readable(values: torch.Tensor) -> torch.Tensor:
    """In a dtype that the kernels read, and with a last stride of 1. A copy only if need be."""
    if values.dtype not in _READ_IN_PLACE:
        values = values.to(_WIDER.get(values.dtype, torch.float32))
    if values.stride(-1) != 1:
        values = values.squeeze(-1).unsqueeze(-1) if values.shape[-1] == 1 else values.contiguous()
    return values


def validate_centroids(
    centroids: Array, values: torch.Tensor, kind: ArrayKind, name: str = "centroids"
) -> torch.Tensor:
    """Contiguous and floating [B, K, d], beside `values`. One [K, d] set serves every problem of a batch."""
    tensor = as_tensor(centroids, name)
    batch, _, d = values.shape
    shape = tensor.shape
    if not (len(shape) == 2 or (kind.batched and len(shape) == 3 and shape[0] == batch)) or shape[-1] != d:
        expected = f"[K, {d}] or [{batch}, K, {d}]" if kind.batched else f"[K, {d}]"
        raise ValueError(f"{name} must be {expected} to match x, not {list(shape)}")
    if not 1 <= shape[-2] <= MAX_CLUSTERS:
        raise ValueError(f"{name} must have 1 to {MAX_CLUSTERS:,} rows, not {shape[-2]:,}")
    if tensor.dtype in WIDE_INTEGERS:
        check_integer_range(tensor.expand(batch, -1, -1), kind, name)
    if tensor.device != values.device:
        tensor = tensor.to(values.device)
    if tensor.dtype not in _FLOATS:
        tensor = tensor.double()
    return (tensor.expand(batch, -1, -1) if len(shape) == 2 else tensor).contiguous()


def validate_labels(labels: Array, values: torch.Tensor, kind: ArrayKind) -> torch.Tensor:
    """Contiguous int32 [B, N], beside `values`."""
    tensor = as_tensor(labels, "labels")
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise TypeError(f"labels must be integers, not {tensor.dtype}")
    expected = values.shape[:2] if kind.batched else values.shape[1:2]
    if tensor.shape != expected:
        raise ValueError(f"labels must be {list(expected)} to match x, not {list(tensor.shape)}")
    tensor = tensor.to(values.device, _WIDER.get(tensor.dtype, tensor.dtype))
    if tensor.element_size() > 4:
        tensor = tensor.clamp(-(2**31), 2**31 - 1)  # a label out of range must not wrap into it
    return tensor.int().reshape(values.shape[:2]).contiguous()


def validate_weights(sample_weight: Array, values: torch.Tensor, kind: ArrayKind) -> torch.Tensor | None:
    """Contiguous float64 [B, N], beside `values`. One number, or one [N] set, serves every problem of a batch."""
    if sample_weight is None:
        return None
    tensor = as_tensor(sample_weight, "sample_weight")
    batch, n, _ = values.shape
    if tensor.shape not in ((), (n,), (batch, n) if kind.batched else ()):
        expected = f"[{n}] or [{batch}, {n}]" if kind.batched else f"[{n}]"
        raise ValueError(f"sample_weight must be {expected} to match x, not {list(tensor.shape)}")
    weights = tensor.to(values.device).double().expand(batch, n).contiguous()
    raise_for_rows(~((weights >= 0) & (weights < torch.inf)), kind, "sample_weight is negative, NaN or infinite")
    return weights


def check_integer_range(values: torch.Tensor, kind: ArrayKind, name: str) -> None:
    """Distances are float64's, in which different integers beyond 2⁵³ can be equal."""
    if values.dtype in WIDE_INTEGERS and values.numel():
        signed = values.view(torch.int64)  # torch cannot reduce uint64
        bad = (signed.amax(2) > 2**53) | (signed.amin(2) < (-(2**53) if values.dtype.is_signed else 0))
        advice = ". Subtract an offset, or convert it to float64 to accept the rounding"
        raise_for_rows(bad, kind, f"{name} has an integer beyond 2⁵³, which float64 would round,", advice)


def raise_for_rows(bad: torch.Tensor, kind: ArrayKind, fault: str, advice: str = "") -> None:
    """Names the first row that the [B, N] mask marks, if there is one."""
    if bad.any():
        problem, row = divmod(int(bad.flatten().view(torch.uint8).argmax()), bad.shape[1])
        place = kind.name_row(problem, kind.first_row + row) + (f" of problem {problem}" if kind.batched else "")
        raise ValueError(f"{fault} in {place}{advice}")
