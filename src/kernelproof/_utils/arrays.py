"""The caller's arrays as tensors, and results as the caller's kind of array."""

import sys
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

Array: TypeAlias = Any  # torch, NumPy or CuPy, or whatever NumPy can read
Device: TypeAlias = str | int | torch.device | None
Library: TypeAlias = Literal["torch", "numpy", "cupy"]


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


def add_in_order(target: torch.Tensor, index: torch.Tensor, source: torch.Tensor) -> None:
    """`index_add_` with the same bits every time. On a GPU that uses atomics, and `index_put_` sorts."""
    if target.is_cuda:
        target.index_put_((index,), source, accumulate=True)
    else:
        target.index_add_(0, index, source)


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
