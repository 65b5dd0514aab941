"""Our rebuild of the blog's design, in plain Triton, kept for comparison.

One launch pools all tables. Backward sorts the lookups by row and run-length encodes them into segments. One program
streams a segment of up to `threshold` lookups; longer ones are split into chunks, whose sums meet before the optimizer
is applied. Where the blog is silent, launch settings follow torchrec's for Hopper: one warp per row, and a fixed grid
that strides over segments.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.studies.fbtriton.design import row_kernels, segment_kernels

UPDATE_KERNELS: tuple[str, ...] = ("update_short_segments", "sum_chunks", "update_long_segments")

PROGRAMS = 24_576  # the grid of a kernel whose amount of work only the device knows
MOST_BAGS_PER_PROGRAM = 4  # with one each, small bags would wait on the rate at which programs start
MOST_TABLES = 65_535  # a grid's second axis
MOST_LOOKUPS = 2**31 - 2**20  # 32-bit places, with room to stride past the last
LARGEST_SHORT_KEY = 2**31 - 1
WIDEST = 1024
_QUAD, _SPAN, _TILE = row_kernels.QUAD.value, row_kernels.SPAN.value, segment_kernels.TILE.value
_TABLE_ALIGNMENT = 64  # elements: a cache line


class _Segments(NamedTuple):
    """The lookups, sorted by row."""

    keys: Tensor
    samples: Tensor
    scales: Tensor | None
    starts: Tensor
    total: Tensor  # how many segments there are


class PublishedEmbeddingBag(torch.nn.Module):
    """Sum-pooled fp16 tables of (rows, dim), trained by exact row-wise Adagrad, in FBGEMM's layout.

    These attributes may change between steps, and none recompiles a kernel:

    - `threshold`: the longest segment that one program streams.
    - `sort_in_forward`: sort and encode on a second stream, beside forward and whatever follows it.
    - `host_sync`: read the segment counts back to size grids and scratch, instead of leaving them on the device.
    - `check_bounds`: add bad lookups to `bad_lookups`. They are skipped either way.
    - `fbgemm_sort`: sort and encode unweighted lookups with FBGEMM's CUDA operator, as torchrec does, instead of
      `torch.sort`. It needs `fbgemm_gpu` imported, and trusts the indices.
    """

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        *,
        lr: float,
        eps: float,
        device: torch.device,
        threshold: int = 256,
        sort_in_forward: bool = False,
        host_sync: bool = False,
        check_bounds: bool = True,
        fbgemm_sort: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < len(tables) <= MOST_TABLES:
            raise ValueError(f"tables: expected 1 to {MOST_TABLES:,} of them, got {len(tables):,}")
        self.lr, self.eps, self.threshold = lr, eps, threshold
        self.sort_in_forward, self.host_sync, self.check_bounds = sort_in_forward, host_sync, check_bounds
        self.fbgemm_sort = fbgemm_sort

        self._lines: list[tuple[int, int, int, int, int]] = []
        self._all_rows = self._output_quads = elements = 0
        for rows, dim in tables:
            if not (0 < rows < 2**31 and 0 < dim <= WIDEST and dim % _QUAD == 0):
                raise ValueError(
                    f"tables: expected 1 to 2³¹ − 1 rows, and a width up to {WIDEST:,} that is a multiple of {_QUAD}, "
                    f"got {(rows, dim)}"
                )
            self._lines.append((self._all_rows, rows, elements // _QUAD, dim // _QUAD, self._output_quads))
            self._all_rows += rows
            self._output_quads += dim // _QUAD
            elements += ceil_div(rows * dim, _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT
        widest = max(dim for _, dim in tables)
        block = max(triton.next_power_of_2(widest), 32 * _QUAD)
        self._row_settings = {"BLOCK": block, "num_warps": max(block // 256, 1)}
        self._sum_quads = widest // _QUAD

        self._layout = torch.tensor(self._lines, dtype=torch.int64, device=device)
        self._first_rows = torch.tensor([*(line[0] for line in self._lines), self._all_rows], device=device)
        self._weights = torch.zeros(elements, dtype=torch.float16, device=device)
        self._momentum = torch.zeros(self._all_rows, dtype=torch.float32, device=device)
        self.bad_lookups = torch.zeros((), dtype=torch.int64, device=device)
        self._device = self._weights.device
        self._anchor = torch.empty(0, device=device, requires_grad=True)  # gives autograd a reason to call backward
        # At equal priority the sort would queue behind all of forward's programs.
        self._sort_stream = torch.cuda.Stream(self._device, priority=-1) if self._device.type == "cuda" else None

    def tables(self) -> list[Tensor]:
        return [
            self._weights[first * _QUAD :][: rows * quads * _QUAD].view(rows, -1)
            for _, rows, first, quads, _ in self._lines
        ]

    def momentum(self) -> list[Tensor]:
        return [self._momentum[first : first + rows] for first, rows, *_ in self._lines]

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """The pooled rows, fp32 [batch, sum of dims]. Backward through them updates the tables."""
        self._validate(indices, offsets, per_sample_weights)
        indices, offsets = indices.contiguous(), offsets.contiguous()
        scales = None if per_sample_weights is None else per_sample_weights.detach().contiguous()
        if self.check_bounds:
            self.check(indices, offsets)
        sort_now = self.sort_in_forward and torch.is_grad_enabled() and len(indices) > 0 and len(offsets) > 1
        with torch.cuda.device_of(self._weights):
            return _Step.apply(self._anchor, self, indices, offsets, scales, sort_now)

    def check(self, indices: Tensor, offsets: Tensor) -> None:
        """Adds to `bad_lookups` the indices outside their table and the bags with impossible offsets."""
        self._validate(indices, offsets, None)
        if batch := self._batch(offsets):
            with torch.cuda.device_of(self._weights):
                segment_kernels.count_bad_lookups[self._bag_grid(batch, segment_kernels.CHECKED_BAGS.value)](
                    self._layout, indices.contiguous(), offsets.contiguous(), self.bad_lookups, len(indices), batch
                )

    def _validate(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> None:
        integers = torch.int32, torch.int64
        for name, tensor, dtypes in (
            ("indices", indices, integers),
            ("offsets", offsets, integers),
            ("per_sample_weights", scales, (torch.float32,)),
        ):
            if tensor is not None and (tensor.dtype not in dtypes or tensor.ndim != 1 or tensor.device != self._device):
                raise ValueError(
                    f"{name}: expected a vector of {' or '.join(map(str, dtypes))} on {self._device}, "
                    f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
                )
        if not len(offsets) or (len(offsets) - 1) % len(self._lines):
            raise ValueError(f"offsets: expected {len(self._lines)} × batch + 1 entries, got {len(offsets):,}")
        if len(indices) > MOST_LOOKUPS:
            raise ValueError(f"indices: expected at most {MOST_LOOKUPS:,}, got {len(indices):,}")
        if scales is not None and len(scales) != len(indices):
            raise ValueError(f"per_sample_weights: expected {len(indices):,}, one for each index, got {len(scales):,}")

    def _batch(self, offsets: Tensor) -> int:
        return (len(offsets) - 1) // len(self._lines)

    def _bag_grid(self, batch: int, bags_per_program: int) -> tuple[int, int]:
        return ceil_div(batch, bags_per_program), len(self._lines)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _pool(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        batch = self._batch(offsets)
        output = self._empty(batch, self._output_quads * _QUAD, dtype=torch.float32)
        if batch:
            bags = min(max(len(offsets) // PROGRAMS, 1), MOST_BAGS_PER_PROGRAM)
            row_kernels.pool_bags[self._bag_grid(batch, bags)](
                self._weights, self._layout, indices, offsets, scales, output, len(indices), batch, self._output_quads,
                bags, WEIGHTED=scales is not None, **self._row_settings,
            )  # fmt: skip
        return output

    def _pool_and_sort(
        self, indices: Tensor, offsets: Tensor, scales: Tensor | None
    ) -> tuple[Tensor, _Segments, torch.cuda.Event | None]:
        """The event marks the end of the sort. Only backward waits for it."""
        if (stream := self._sort_stream) is None:
            return self._pool(indices, offsets, scales), self._sort(indices, offsets, scales), None
        stream.wait_stream(torch.cuda.current_stream())
        output = self._pool(indices, offsets, scales)
        with torch.cuda.stream(stream):
            segments = self._sort(indices, offsets, scales)
        _record_stream((indices, offsets, scales), stream)
        return output, segments, stream.record_event()

    def _sort(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> _Segments:
        lookups, batch = len(indices), self._batch(offsets)
        if self.fbgemm_sort and scales is None:
            return self._sort_with_fbgemm(indices, offsets)
        key_type = torch.int32 if self._all_rows <= LARGEST_SHORT_KEY else torch.int64
        # A lookup that is out of bounds or in no bag keeps this key, and sorts last.
        keys = torch.full((lookups,), self._all_rows, dtype=key_type, device=self._device)
        samples = self._empty(lookups)
        segment_kernels.write_keys[self._bag_grid(batch, segment_kernels.KEYED_BAGS.value)](
            self._layout, indices, offsets, keys, samples, lookups, batch
        )
        keys, order = torch.sort(keys, stable=True)

        tiles = ceil_div(lookups, _TILE)
        sorted_samples, segments_in_tile = self._empty(lookups), self._empty(tiles)
        sorted_scales = None if scales is None else torch.empty_like(scales)
        segment_kernels.gather_and_count_segments[(tiles,)](
            keys, order, samples, scales, sorted_samples, sorted_scales, segments_in_tile, lookups, scales is not None
        )
        segments_so_far = segments_in_tile.cumsum(0, dtype=torch.int32)
        starts = self._empty(min(lookups, self._all_rows + 1) + 1)
        segment_kernels.write_segment_starts[(tiles,)](keys, segments_so_far, starts, lookups)
        return _Segments(keys, sorted_samples, sorted_scales, starts, segments_so_far[-1:])

    def _sort_with_fbgemm(self, indices: Tensor, offsets: Tensor) -> _Segments:
        bits, mask = torch.ops.fbgemm.get_infos_metadata(indices, self._batch(offsets), len(self._lines))
        _, keys, tables_and_samples, _, _, total, starts = torch.ops.fbgemm.transpose_embedding_input(
            self._first_rows, self._all_rows.bit_length(), indices, offsets.to(indices.dtype),
            info_B_num_bits=bits, info_B_mask=mask,
        )  # fmt: skip
        return _Segments(keys, tables_and_samples & mask, None, starts[: self._all_rows + 1], total)

    def _update(self, segments: _Segments, gradient: Tensor) -> None:
        lookups, tables = len(segments.keys), len(self._lines)
        threshold = min(max(self.threshold, 0), lookups)
        most_short = len(segments.starts) - 1
        most_long = min(lookups // (threshold + 1), self._all_rows)
        short_segments, long_segments = self._empty(most_short, _SPAN), self._empty(max(most_long, 1), _SPAN)
        counts = torch.zeros(3, dtype=torch.int32, device=self._device)
        short_count, long_count, chunk_count = counts.unbind()
        segment_kernels.classify_segments[(ceil_div(most_short, _TILE),)](
            self._layout, segments.keys, segments.starts, segments.total, short_segments, short_count, long_segments,
            long_count, tables, (tables - 1).bit_length(), self._all_rows, threshold,
        )  # fmt: skip
        if self.host_sync:
            most_short, most_long, _ = counts.tolist()

        weighted, lr, eps = segments.scales is not None, float(self.lr), float(self.eps)
        if most_short:
            row_kernels.update_short_segments[(min(most_short, PROGRAMS),)](
                self._weights, self._momentum, self._layout, gradient, segments.samples, segments.scales,
                short_segments, short_count, self._output_quads, lr, eps, WEIGHTED=weighted, **self._row_settings,
            )  # fmt: skip
        if most_long:
            most_chunks = lookups // segment_kernels.CHUNK.value + most_long
            chunks = self._empty(most_chunks, _SPAN)
            sums = self._empty(most_long, self._sum_quads * _QUAD, dtype=torch.float32)
            segment_kernels.split_long_segments[(min(most_long, PROGRAMS),)](
                long_segments, long_count, chunks, chunk_count, sums, self._sum_quads, **self._row_settings
            )
            row_kernels.sum_chunks[(min(most_chunks, PROGRAMS),)](
                self._layout, gradient, segments.samples, segments.scales, chunks, chunk_count, sums,
                self._output_quads, self._sum_quads, WEIGHTED=weighted, **self._row_settings,
            )  # fmt: skip
            row_kernels.update_long_segments[(min(most_long, PROGRAMS),)](
                self._weights, self._momentum, self._layout, long_segments, long_count, sums, self._sum_quads, lr, eps,
                **self._row_settings,
            )  # fmt: skip


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, module: PublishedEmbeddingBag, indices: Tensor, offsets: Tensor,
        scales: Tensor | None, sort_now: bool,
    ) -> Tensor:  # fmt: skip
        ctx.module = module
        if sort_now:
            output, segments, ctx.sorted = module._pool_and_sort(indices, offsets, scales)
            ctx.save_for_backward(indices, offsets, scales, *segments)
            return output
        ctx.sorted = None
        ctx.save_for_backward(indices, offsets, scales)
        return module._pool(indices, offsets, scales)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        indices, offsets, scales, *early = ctx.saved_tensors
        if len(indices) and len(gradient):
            if ctx.sorted is not None:
                torch.cuda.current_stream().wait_event(ctx.sorted)
                _record_stream(early, torch.cuda.current_stream())
            segments = _Segments(*early) if early else ctx.module._sort(indices, offsets, scales)
            ctx.module._update(segments, gradient.contiguous())
        return (None,) * 6


def _record_stream(tensors: Sequence[Tensor | None], stream: torch.cuda.Stream) -> None:
    """Stops the allocator from reusing memory that another stream still reads."""
    for tensor in tensors:
        if tensor is not None:
            tensor.record_stream(stream)
