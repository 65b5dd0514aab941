"""Checks of `linear_compress`'s arguments. Each error names the argument."""

import torch
from torch import Tensor

from kernelproof._utils import torch_internals
from kernelproof._utils.arrays import Array, as_tensor, library_of
from kernelproof.lce.groups import out_of_range

DIMENSIONS = {
    "w_user": ("M", "Ku"),
    "w_cand": ("M", "Kc"),
    "user": ("U", "Ku", "N"),
    "cand": ("B", "Kc", "N"),
    "cand_to_user": ("B",),
}
FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset(getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64))


def as_tensors(*arrays: Array) -> list[Tensor]:
    """Tensors and CuPy arrays stay where they are. Anything else is copied to cand's device.

    A list has no dtype of its own, so it takes cand's.
    """
    given = dict(zip(DIMENSIONS, arrays, strict=True))
    tensors = {name: array if isinstance(array, Tensor) else as_tensor(array, name) for name, array in given.items()}
    dtype, device = tensors["cand"].dtype, tensors["cand"].device
    for name in (name for name, array in given.items() if isinstance(array, list | tuple | range)):
        if name != "cand_to_user":
            tensors[name] = tensors[name].to(dtype)
        elif not given[name]:  # NumPy reads an empty one as floats
            tensors[name] = tensors[name].long()
    return [tensor.to(device) if library_of(given[name]) == "numpy" else tensor for name, tensor in tensors.items()]


def check_tensors(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor) -> None:
    """Every call pays for this, so good arguments pass one expression, and only bad ones are gone through by name."""
    if not (
        w_user.layout is w_cand.layout is user.layout is cand.layout is cand_to_user.layout is torch.strided
        and w_user.dtype is w_cand.dtype is user.dtype is cand.dtype in FLOATS
        and cand_to_user.dtype in INTEGERS
        and w_user.device == w_cand.device == user.device == cand.device == cand_to_user.device
        and _shapes_agree(w_user.shape, w_cand.shape, user.shape, cand.shape, cand_to_user.shape)
    ):
        tensors = dict(zip(DIMENSIONS, (w_user, w_cand, user, cand, cand_to_user), strict=True))
        _check_kinds(tensors)
        _check_shapes(tensors)


def _shapes_agree(w_user: torch.Size, w_cand: torch.Size, user: torch.Size, cand: torch.Size, ids: torch.Size) -> bool:
    return (
        (len(w_user), len(w_cand), len(user), len(cand), len(ids)) == (2, 2, 3, 3, 1)
        and w_user[0] == w_cand[0]
        and w_user[1] == user[1]
        and w_cand[1] == cand[1]
        and user[2] == cand[2]
        and ids[0] == cand[0]
    )


def _check_kinds(tensors: dict[str, Tensor]) -> None:
    cand = tensors["cand"]
    if cand.dtype not in FLOATS:
        raise TypeError(f"cand must be float16, bfloat16, float32 or float64, not {cand.dtype}")
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
        if name == "cand_to_user":
            if tensor.dtype not in INTEGERS:
                raise TypeError(f"cand_to_user must hold integers, not {tensor.dtype}")
        elif tensor.dtype != cand.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but cand is {cand.dtype}: weights and features need one dtype")
        if tensor.device != cand.device:
            raise ValueError(f"{name} is on {tensor.device} but cand is on {cand.device}")


def _check_shapes(tensors: dict[str, Tensor]) -> None:
    def describe(name: str) -> str:
        return f"{name} [{', '.join(DIMENSIONS[name])}] has the shape {list(tensors[name].shape)}"

    first_seen: dict[str, tuple[str, int]] = {}
    for name, tensor in tensors.items():
        if tensor.ndim != len(DIMENSIONS[name]):
            raise ValueError(f"{name} must be {len(DIMENSIONS[name])}-dimensional: {describe(name)}")
        for dimension, size in zip(DIMENSIONS[name], tensor.shape, strict=True):
            other, expected = first_seen.setdefault(dimension, (name, size))
            if size != expected:
                raise ValueError(f"{other} and {name} disagree on {dimension}: {describe(other)}, and {describe(name)}")


def check_range(cand_to_user: Tensor, users: int) -> None:
    """Waits for the GPU, if the indices are there."""
    outside = out_of_range(cand_to_user, users)
    if outside.any():
        position = int(outside.byte().argmax())
        valid = f"outside 0 to {users - 1}" if users else "but there are no users"
        raise IndexError(f"cand_to_user[{position}] is {cand_to_user[position].item()}, {valid}")


def assert_range(cand_to_user: Tensor, users: int) -> None:
    """For a CUDA graph, whose replay cannot raise: a device-side assertion, like that of torch's own indexing."""
    message = "linear_compress: an index in cand_to_user is out of range"
    torch_internals.assert_async(~out_of_range(cand_to_user, users).any(), message)


def refuse_nested(*tensors: Tensor) -> None:
    """torch would refuse them before the operator's own checks, and not by name."""
    for name, tensor in zip(DIMENSIONS, tensors, strict=True):
        if tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a nested one")
