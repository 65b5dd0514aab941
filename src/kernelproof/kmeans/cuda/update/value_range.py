"""The range of the points' values, from one pass on a GPU."""

import math
import struct

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.update import programs
from kernelproof.kmeans.inputs.points import Points, ValueRange

THREADS, LOADS, BLOCKS_PER_SM = 256, 4, 4
_PARAMS = struct.Struct("q2I")


def value_range(values: torch.Tensor) -> ValueRange:
    """Waits for the GPU."""
    if not values.is_floating_point() and values.element_size() <= 2:
        return ValueRange(2.0 ** (8 * values.element_size()), 1.0)
    stream = streams.current_stream(values.device)
    layout, rows = programs.describe(Points(values))
    batch, n, _ = values.shape
    tile_rows = max(2 * THREADS * LOADS // layout.pieces, 1)
    tiles = ceil_div(n, tile_rows)
    blocks = min(batch * tiles, BLOCKS_PER_SM * stream.multiprocessors)
    program = programs.program("value_range.cu", layout, BLOCK=THREADS, LOADS=LOADS, TILE_ROWS=tile_rows)
    found = stream.pinned(2 * blocks, torch.float64)
    params = rows + _PARAMS.pack(found.data_ptr(), batch, tiles)
    with stream.selected():
        stream.launch_with_params(program, "value_range", blocks, THREADS, params)
        stream.synchronize()
    peak, minus_lowest = found.numpy().reshape(2, blocks).max(1).tolist()
    return ValueRange(peak, math.ldexp(0.5, math.frexp(minus_lowest)[1]))
