"""Recognises data again, at the device's speed. It guards against mistakes, not against forgery."""

import torch

from kernelproof.kmeans.chunked.dataset import ChunkedDataset
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.stats import blocks

_WORDS = {1: torch.int8, 2: torch.int16}  # wider values are read as int32, so that no product loses a high bit
_ODD = 0x5851F42D4C957F2D


def checksum(data: ChunkedDataset) -> str:
    """Of every value and weight, and its place. It is a sum modulo 2⁶⁴, so chunks and ranks do not change it."""
    batch, n, _ = data.shape
    total = torch.zeros(1, dtype=torch.int64, device=data.device)

    def count(first: int, length: int) -> torch.Tensor:
        return torch.arange(first, first + length, device=data.device)

    def add(span: slice, points: Points) -> None:
        _, rows, d = points.values.shape
        word = _WORDS.get(points.values.element_size(), torch.int32)
        factors = _scrambled(count(1, d * points.values.element_size() // word.itemsize)) | 1
        keys = _scrambled(count(0, batch)[:, None] * n + count(data.first_row + span.start + 1, rows))
        for block in blocks(batch, rows, len(factors)):
            keys[block] += (points.values[block].contiguous().view(word) * factors).sum(2)
        if points.weights is not None:
            keys = _scrambled(keys).add_(points.weights.view(torch.int64))
        total.add_(_scrambled(keys).sum())

    data.for_each_chunk(add)
    return f"{int(data.ranks.sum(total)) % 2**64:016x}"


def _scrambled(keys: torch.Tensor) -> torch.Tensor:
    """In place. The shifts carry high bits down, and the products carry low bits up."""
    for shift in (32, 29, 32):
        keys.bitwise_xor_((keys >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(_ODD)
    return keys
