"""The caller's arrays as tensors, and results as the caller's kind of array."""

import sys
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from kernelproof.gpu.device import resolve_device
from kernelproof.kmeans.points import MAX_CLUSTERS, MAX_DIMENSIONS, MAX_ROWS

Array: TypeAlias = Any  # torch, NumPy or CuPy, or whatever NumPy can read
Device: TypeAlias = str | int | torch.device | None
Library: TypeAlias = Literal["torch", "numpy", "cupy"]

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_READ_IN_PLACE = _FLOATS | {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_WIDER = {torch.bool: torch.uint8, torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}


class Kind(NamedTuple):
    """What an input was, so that results can be the same."""

    library: Library
    device: torch.device
    batched: bool

    def result(self, tensor: torch.Tensor) -> Array:
        """`tensor` has a batch dimension, which is dropped if the input had none."""
        return export(tensor if self.batched else tensor[0], self.library, self.device)


def library_of(array: Array) -> Library:
    if isinstance(array, torch.Tensor):
        return "torch"
    cupy = sys.modules.get("cupy")
    return "cupy" if cupy is not None and isinstance(array, cupy.ndarray) else "numpy"


def export(tensor: torch.Tensor, library: Library, device: torch.device) -> Array:
    if tensor.device != device:
        tensor = tensor.to(device)
    if library == "torch":
        return tensor
    if tensor.dtype == torch.bfloat16:  # which only torch has
        tensor = tensor.float()
    if library == "numpy":
        return tensor.numpy()
    import cupy

    with torch.cuda.device(device), cupy.cuda.Device(device.index):
        return cupy.from_dlpack(tensor)  # makes CuPy's current stream wait for torch's


def as_tensor(array: Array, name: str) -> torch.Tensor:
    """A dense tensor of real numbers, which shares the array's memory if torch can address it."""
    library = library_of(array)
    if library == "torch":
        if array.layout != torch.strided or array.is_nested or array.is_quantized:
            raise TypeError(f"{name} must be a dense tensor, not a sparse, nested or quantized one")
        tensor = array.detach() if array.requires_grad else array
    elif library == "cupy":
        # torch has no negative strides. The import makes torch's current stream wait for CuPy's.
        tensor = torch.from_dlpack(array.copy() if min(array.strides, default=0) < 0 else array)
    else:
        tensor = _from_host(array, name)
    if tensor.is_complex():
        raise ValueError(f"Complex data not supported: {name} is {tensor.dtype}")
    return tensor


def accept_values(x: Array, device: Device) -> tuple[torch.Tensor, Kind]:
    """[B, N, d] with a last stride of 1, on the device that will do the work."""
    values = as_tensor(x, "x")
    shape = values.shape
    if len(shape) not in (2, 3):
        advice = ". Reshape your data to [N, 1] if it has one feature, or [1, d] if it is one point"
        raise ValueError(f"x must be [N, d] or [B, N, d], not {list(shape)}{advice if len(shape) == 1 else ''}")
    if shape[-1] == 0:
        raise ValueError(f"x has 0 feature(s) (shape={tuple(shape)}) while a minimum of 1 is required.")
    if shape[-1] > MAX_DIMENSIONS:
        raise ValueError(f"x has {shape[-1]:,} features, and the limit is {MAX_DIMENSIONS:,}")
    if shape[-2] > MAX_ROWS:
        raise ValueError(f"x has {shape[-2]:,} rows, and the limit is {MAX_ROWS:,}")
    kind = Kind(library_of(x), values.device, batched=len(shape) == 3)
    if device is not None or not values.is_cuda:
        values = values.to(resolve_device(device))
    if values.dtype not in _READ_IN_PLACE:
        values = values.to(_WIDER.get(values.dtype, torch.float32))
    if values.stride(-1) != 1:
        values = values.squeeze(-1).unsqueeze(-1) if shape[-1] == 1 else values.contiguous()
    return values if kind.batched else values.unsqueeze(0), kind


def accept_centroids(centroids: Array, values: torch.Tensor, kind: Kind, name: str = "centroids") -> torch.Tensor:
    """Contiguous and floating [B, K, d], beside `values`. One [K, d] set serves every problem of a batch."""
    tensor = as_tensor(centroids, name)
    batch, _, d = values.shape
    shape = tensor.shape
    if not (len(shape) == 2 or (kind.batched and len(shape) == 3 and shape[0] == batch)) or shape[-1] != d:
        expected = f"[K, {d}] or [{batch}, K, {d}]" if kind.batched else f"[K, {d}]"
        raise ValueError(f"{name} must be {expected} to match x, not {list(shape)}")
    if not 1 <= shape[-2] <= MAX_CLUSTERS:
        raise ValueError(f"{name} must have 1 to {MAX_CLUSTERS:,} rows, not {shape[-2]:,}")
    if tensor.device != values.device:
        tensor = tensor.to(values.device)
    if tensor.dtype not in _FLOATS:
        tensor = tensor.double()
    return (tensor.expand(batch, -1, -1) if len(shape) == 2 else tensor).contiguous()


def accept_labels(labels: Array, values: torch.Tensor, kind: Kind) -> torch.Tensor:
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


def accept_weights(sample_weight: Array, values: torch.Tensor, kind: Kind) -> torch.Tensor | None:
    """Contiguous float64 [B, N], beside `values`. One number, or one [N] set, serves every problem of a batch."""
    if sample_weight is None:
        return None
    tensor = as_tensor(sample_weight, "sample_weight")
    batch, n, _ = values.shape
    if tensor.shape not in ((), (n,), (batch, n) if kind.batched else ()):
        expected = f"[{n}] or [{batch}, {n}]" if kind.batched else f"[{n}]"
        raise ValueError(f"sample_weight must be {expected} to match x, not {list(tensor.shape)}")
    weights = tensor.to(values.device).double().expand(batch, n).contiguous()
    refuse_rows(~((weights >= 0) & (weights < torch.inf)), kind, "sample_weight is negative, NaN or infinite")
    return weights


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def refuse_rows(bad: torch.Tensor, kind: Kind, fault: str) -> None:
    """Names the first row that the [B, N] mask marks, if there is one."""
    if bad.any():
        problem, row = divmod(int(bad.flatten().view(torch.uint8).argmax()), bad.shape[1])
        raise ValueError(f"{fault} in row {row}" + (f" of problem {problem}" if kind.batched else ""))


def _from_host(array: Array, name: str) -> torch.Tensor:
    if hasattr(type(array), "toarray"):
        raise TypeError(f"{name} must be dense, not sparse: convert it with toarray()")
    if isinstance(array, np.ndarray) and np.any(getattr(array, "mask", False)):
        raise ValueError(f"{name} has masked values: fill or drop them")
    if array is None:
        raise TypeError(f"{name} must be an array of numbers, not None")
    try:
        host = np.asarray(array)
        if host.dtype.kind in "SUMm" or host.dtype.names:
            raise TypeError(f"its dtype is {host.dtype}")
        if host.dtype.kind == "c":
            host = host.astype(np.complex128)  # for the caller to refuse
        elif host.dtype.kind not in "biuf" or host.dtype.char == "g":  # objects, long doubles, and add-on types
            host = host.astype(np.float64)
    except (TypeError, ValueError) as error:
        family = TypeError if isinstance(error, TypeError) else ValueError
        raise family(f"{name} must be an array of numbers: {error}") from None
    addressable = host.flags.aligned and all(stride >= 0 and stride % host.itemsize == 0 for stride in host.strides)
    if not (addressable and host.dtype.isnative):
        host = host.astype(host.dtype.newbyteorder("="), order="C")
    # Nothing writes to an input, so an alias without the read-only flag spares torch's warning and a copy.
    interface = {**host.__array_interface__, "data": (host.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=host)))
