"""Our rebuild of the blog's design, in plain Triton, kept for comparison.

Forward loops over the tables inside each program, and one small table with long bags may take a histogram instead.
Backward sorts the lookups by row, run-length encodes them into segments, and classifies those on the GPU. One program
streams a short segment, in a launch for its bucket of widths; long ones are split into chunks, whose sums meet before
the optimizer is applied. Where the blog is silent, launch settings follow torchrec's for Hopper.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.studies.fbtriton.design import row_kernels, segment_kernels
from kernelproof.studies.fbtriton.workloads import THRESHOLD, histogram_table

UPDATE_KERNELS: tuple[str, ...] = ("update_short_segments", "sum_chunks", "update_long_segments")

PROGRAMS = 24_576  # the grid of a kernel whose amount of work only the device knows
LARGE_BATCH = 65_536  # from which a program pools two bags
BACKWARD_GATHER = 2  # rows in flight together
NARROWEST_BUCKET = 32  # a warp
MOST_TABLES = 65_535  # a grid's second axis
MOST_LOOKUPS = 2**31 - 2**20  # 32-bit places, with room to stride past the last
LARGEST_SHORT_KEY = 2**31 - 1
WIDEST = 1024
_FBGEMM_WARNS = 1  # its BoundsCheckMode.WARNING
_SPAN, _TILE = row_kernels.SPAN.value, segment_kernels.TILE.value


class _Segments(NamedTuple):
    """The lookups, sorted by row."""

    keys: Tensor
    samples: Tensor
    scales: Tensor | None
    starts: Tensor
    total: Tensor  # how many segments there are


class PublishedEmbeddingBag(torch.nn.Module):
    """Sum-pooled tables of (rows, dim), trained by exact row-wise Adagrad, in FBGEMM's layout.

    `bags` are the tables' usual bag lengths, which choose the one for the histogram if `dtype` is fp16. Bad lookups
    are skipped, and added to `bad_lookups`. These attributes may change between steps:

    - `threshold`, `chunk`: the length from which a segment is split, and that of its parts.
    - `sort_in_forward`: sort and encode in forward, on the same stream.
    - `host_sync`: read the segment counts back to size grids and scratch, instead of leaving them on the device.
    - `use_fbgemm`: sort and encode with FBGEMM's CUDA, and check weighted lookups with it first, as the design does. It
      needs `fbgemm_gpu` imported, and its sort trusts the indices.
    """

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        *,
        lr: float,
        eps: float,
        device: torch.device,
        dtype: torch.dtype = torch.float16,
        bags: Sequence[int] | None = None,
        threshold: int = THRESHOLD,
        chunk: int = THRESHOLD,
        sort_in_forward: bool = False,
        host_sync: bool = False,
        use_fbgemm: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < len(tables) <= MOST_TABLES:
            raise ValueError(f"tables: expected 1 to {MOST_TABLES:,} of them, got {len(tables):,}")
        self.lr, self.eps, self.threshold, self.chunk = lr, eps, threshold, chunk
        self.sort_in_forward, self.host_sync, self.use_fbgemm = sort_in_forward, host_sync, use_fbgemm

        blocks = [max(triton.next_power_of_2(dim), NARROWEST_BUCKET) for _, dim in tables]
        self._buckets = dict.fromkeys(sorted(blocks), 0)  # the rows of each block size
        self._lines: list[tuple[int, int, int, int, int, int]] = []
        self._all_rows = self._output_width = elements = 0
        for (rows, dim), block in zip(tables, blocks, strict=True):
            if not (0 < rows < 2**31 and 0 < dim <= WIDEST):
                raise ValueError(f"tables: expected 1 to 2³¹ − 1 rows of width 1 to {WIDEST:,}, got {(rows, dim)}")
            bucket = list(self._buckets).index(block)
            self._lines.append((self._all_rows, rows, elements, dim, self._output_width, bucket))
            self._buckets[block] += rows
            self._all_rows += rows
            self._output_width += dim
            elements += rows * dim
        self._row_settings = {"BLOCK": max(blocks), "num_warps": 1}
        self._histogram_table = histogram_table(tables, bags) if bags and dtype == torch.float16 else None

        self._layout = torch.tensor(self._lines, dtype=torch.int64, device=device)
        self._rows = torch.tensor([rows for rows, _ in tables], device=device)
        self._first_rows = torch.tensor([*(line[0] for line in self._lines), self._all_rows], device=device)
        self._bucket_rows = torch.tensor(list(self._buckets.values()), device=device)
        self._weights = torch.zeros(elements, dtype=dtype, device=device)
        self._momentum = torch.zeros(self._all_rows, dtype=torch.float32, device=device)
        self.bad_lookups = torch.zeros(1, dtype=torch.int64, device=device)
        self._device = self._weights.device
        self._anchor = torch.empty(0, device=device, requires_grad=True)  # gives autograd a reason to call backward

    def tables(self) -> list[Tensor]:
        return [self._weights[first:][: rows * dim].view(rows, dim) for _, rows, first, dim, *_ in self._lines]

    def momentum(self) -> list[Tensor]:
        return [self._momentum[first : first + rows] for first, rows, *_ in self._lines]

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """The pooled rows, fp32 [batch, sum of dims]. Backward through them updates the tables."""
        self._validate(indices, offsets, per_sample_weights)
        indices, offsets = indices.contiguous(), offsets.contiguous()
        scales = None if per_sample_weights is None else per_sample_weights.detach().contiguous()
        sort_now = self.sort_in_forward and torch.is_grad_enabled() and len(indices) > 0 and len(offsets) > 1
        with torch.cuda.device_of(self._weights):
            return _Step.apply(self._anchor, self, indices, offsets, scales, sort_now)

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

    def _empty(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _check(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> None:
        """What comes before the pooling kernels, which check each index as they read it."""
        if self.use_fbgemm and scales is not None:
            torch.ops.fbgemm.bounds_check_indices(
                self._rows, indices, offsets.to(indices.dtype), _FBGEMM_WARNS, self.bad_lookups, scales,
                bounds_check_version=2,
            )  # fmt: skip
        else:
            bags = len(offsets) - 1
            segment_kernels.count_bad_offsets[(ceil_div(bags, _TILE),)](
                offsets, self.bad_lookups, len(indices), bags, enable_fp_fusion=True
            )

    def _pool(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> Tensor:
        batch, tables, weighted = self._batch(offsets), len(self._lines), scales is not None
        output = self._empty(batch, self._output_width, dtype=torch.float32)
        if not batch:
            return output
        self._check(indices, offsets, scales)
        sizes = len(indices), batch, self._output_width
        skipped, bags = -1, 2 if batch >= LARGE_BATCH and not weighted else 1
        if self._histogram_table is not None and not weighted:
            skipped, bags = self._histogram_table, 4
            _, rows, _, dim, *_ = self._lines[skipped]
            row_kernels.pool_by_histogram[(ceil_div(batch, row_kernels.HISTOGRAM_BAGS.value),)](
                self._weights, self._layout, indices, offsets, output, self.bad_lookups, *sizes, skipped,
                BINS=max(triton.next_power_of_2(rows), 32), BLOCK=triton.next_power_of_2(dim), num_warps=1,
                enable_fp_fusion=True,
            )  # fmt: skip
        tables_per_program = 1 if weighted else tables
        row_kernels.pool_bags[ceil_div(batch, bags), tables // tables_per_program](
            self._weights, self._layout, indices, offsets, scales, output, self.bad_lookups, *sizes, bags,
            tables_per_program, skipped, GATHER=8 if bags == 2 else 4, WEIGHTED=weighted, **self._row_settings,
            enable_fp_fusion=True,
        )  # fmt: skip
        return output

    def _sort(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> _Segments:
        lookups, batch = len(indices), self._batch(offsets)
        if self.use_fbgemm:
            return self._sort_with_fbgemm(indices, offsets, scales)
        key_type = torch.int32 if self._all_rows <= LARGEST_SHORT_KEY else torch.int64
        # A lookup that is out of bounds or in no bag keeps this key, and sorts last.
        keys = torch.full((lookups,), self._all_rows, dtype=key_type, device=self._device)
        samples = self._empty(lookups)
        segment_kernels.write_keys[ceil_div(batch, segment_kernels.KEYED_BAGS.value), len(self._lines)](
            self._layout, indices, offsets, keys, samples, lookups, batch, enable_fp_fusion=True
        )
        keys, order = torch.sort(keys, stable=True)

        tiles = ceil_div(lookups, _TILE)
        sorted_samples, segments_in_tile = self._empty(lookups), self._empty(tiles)
        sorted_scales = None if scales is None else torch.empty_like(scales)
        segment_kernels.gather_and_count_segments[(tiles,)](
            keys, order, samples, scales, sorted_samples, sorted_scales, segments_in_tile, lookups, scales is not None,
            enable_fp_fusion=True,
        )  # fmt: skip
        segments_so_far = segments_in_tile.cumsum(0, dtype=torch.int32)
        starts = self._empty(min(lookups, self._all_rows + 1) + 1)
        segment_kernels.write_segment_starts[(tiles,)](keys, segments_so_far, starts, lookups, enable_fp_fusion=True)
        return _Segments(keys, sorted_samples, sorted_scales, starts, segments_so_far[-1:])

    def _sort_with_fbgemm(self, indices: Tensor, offsets: Tensor, scales: Tensor | None) -> _Segments:
        bits, mask = torch.ops.fbgemm.get_infos_metadata(indices, self._batch(offsets), len(self._lines))
        unsorted, keys, tables_and_samples, _, _, total, starts = torch.ops.fbgemm.transpose_embedding_input(
            self._first_rows, self._all_rows.bit_length(), indices, offsets.to(indices.dtype),
            info_B_num_bits=bits, info_B_mask=mask,
        )  # fmt: skip
        scales = None if scales is None else scales[unsorted.argsort(stable=True)]  # it does not return its order
        return _Segments(keys, tables_and_samples & mask, scales, starts[: self._all_rows + 1], total)

    def _update(self, segments: _Segments, gradient: Tensor) -> None:
        lookups, tables = len(segments.keys), len(self._lines)
        threshold = min(max(self.threshold, 1), lookups + 1)
        most_short = [min(rows, lookups) for rows in self._buckets.values()]
        most_long = min(lookups // threshold, self._all_rows)
        short_segments, long_segments = self._empty(sum(most_short), _SPAN), self._empty(max(most_long, 1), _SPAN)
        lists = short_segments.split(most_short)
        counts = torch.zeros(len(lists) + 2, dtype=torch.int32, device=self._device)
        *short_counts, long_count, chunk_count = counts.unbind()
        segment_kernels.classify_segments[(ceil_div(len(segments.starts) - 1, _TILE),)](
            self._layout, self._bucket_rows, segments.keys, segments.starts, segments.total, short_segments, counts,
            long_segments, long_count, len(lists), tables, (tables - 1).bit_length(), self._all_rows, lookups,
            threshold, enable_fp_fusion=True,
        )  # fmt: skip
        if self.host_sync:
            *most_short, most_long, _ = counts.tolist()

        lr, eps = float(self.lr), float(self.eps)
        gather = {"GATHER": BACKWARD_GATHER, "WEIGHTED": segments.scales is not None}
        for block, bucket, count, most in zip(self._buckets, lists, short_counts, most_short, strict=True):
            if most:
                row_kernels.update_short_segments[(min(most, PROGRAMS),)](
                    self._weights, self._momentum, self._layout, gradient, segments.samples, segments.scales, bucket,
                    count, self._output_width, lr, eps, BLOCK=block, num_warps=1, **gather, enable_fp_fusion=True,
                )  # fmt: skip
        if most_long:
            most_chunks = lookups // self.chunk + most_long
            chunks = self._empty(most_chunks, _SPAN)
            sums = self._empty(most_long, self._row_settings["BLOCK"], dtype=torch.float32)
            segment_kernels.split_long_segments[(min(most_long, PROGRAMS),)](
                long_segments, long_count, chunks, chunk_count, sums, self.chunk, **self._row_settings,
                enable_fp_fusion=True,
            )  # fmt: skip
            row_kernels.sum_chunks[(min(most_chunks, PROGRAMS),)](
                self._layout, gradient, segments.samples, segments.scales, chunks, chunk_count, sums,
                self._output_width, **gather, **self._row_settings, enable_fp_fusion=True,
            )  # fmt: skip
            row_kernels.update_long_segments[(min(most_long, PROGRAMS),)](
                self._weights, self._momentum, self._layout, long_segments, long_count, sums, lr, eps,
                **self._row_settings, enable_fp_fusion=True,
            )  # fmt: skip


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, module: PublishedEmbeddingBag, indices: Tensor, offsets: Tensor,
        scales: Tensor | None, sort_now: bool,
    ) -> Tensor:  # fmt: skip
        ctx.module, output = module, module._pool(indices, offsets, scales)
        ctx.save_for_backward(indices, offsets, scales, *(module._sort(indices, offsets, scales) if sort_now else ()))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        indices, offsets, scales, *early = ctx.saved_tensors
        if len(indices) and len(gradient):
            segments = _Segments(*early) if early else ctx.module._sort(indices, offsets, scales)
            ctx.module._update(segments, gradient.contiguous())
        return (None,) * 6
