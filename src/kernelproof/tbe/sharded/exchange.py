"""One forward's all-to-all exchanges, and their mirror images for backward. Each method makes exactly one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.tbe.batch import Batch
from kernelproof.tbe.sharded.routing import Outgoing, Router, join_ranges


class Share(NamedTuple):
    """What every rank is told about one rank's batch."""

    bags: int  # per feature
    lookups: int
    weighted: int
    wants_weight_gradient: int
    monotonic: int
    counts: Sequence[int]  # of lookups, by holder

    @property
    def skipped(self) -> int:
        return self.lookups - sum(self.counts)


class Paths(NamedTuple):
    picked: torch.Tensor  # for each lookup that this rank sent, its place in the caller's indices
    arrivals: torch.Tensor  # for each lookup in the held batch, its place among those received
    lengths: torch.Tensor  # of the caller's bags, as [feature, bag]


class Exchange:
    """The held batch is all ranks' samples in the order of the ranks, with only the lookups of this rank's rows."""

    def __init__(self, ranks: Ranks, router: Router, shares: Sequence[Share], output_dtype: torch.dtype) -> None:
        self._ranks, self._router, self._shares, self._output_dtype = ranks, router, shares, output_dtype
        placement, self._own = router.placement, shares[ranks.rank]
        self._layout, self._local_layout = placement.layout, placement.local_layouts[ranks.rank]
        self._sent, self._received = self._own.counts, [share.counts[ranks.rank] for share in shares]
        self._held_bags = sum(share.bags for share in shares)
        self._held_width = len(router.columns[ranks.rank])
        self._held_sums = [share.bags * self._held_width for share in shares]
        self._own_sums = [self._own.bags * len(columns) for columns in router.columns]
        # The output is rounded once, so sums that are still to be added or divided travel in fp32.
        unfinished = self._layout.pooling == "mean" or (self._layout.pooled and placement.cuts_a_feature)
        self._carried = torch.float32 if unfinished else output_dtype

    def send_lookups(self, outgoing: Outgoing, weights: torch.Tensor | None) -> tuple[Batch, Paths]:
        """A message is int32: the bags' lengths, the rows, and the bits of the weights if any rank has weights."""
        features, picked = self._router.placement.features, outgoing.order[: sum(self._sent)]
        columns = [outgoing.rows[: len(picked)]]
        if any(share.weighted for share in self._shares):
            scales = torch.ones_like(picked, dtype=torch.float32) if weights is None else weights.detach()[picked]
            columns.append(scales.view(torch.int32))
        lengths = outgoing.held_lengths.split([len(held) * self._own.bags for held in features])
        messages = list(zip(lengths, *(column.split(list(self._sent)) for column in columns), strict=True))

        feature_count = len(features[self._ranks.rank])
        sizes = [
            [feature_count * share.bags, *[count] * len(columns)]
            for share, count in zip(self._shares, self._received, strict=True)
        ]
        inbox = self._ranks.exchange(
            torch.cat([part for message in messages for part in message]),
            [sum(map(len, message)) for message in messages],
            list(map(sum, sizes)),
        )
        parts, stride = inbox.split([size for message in sizes for size in message]), 1 + len(columns)
        arrivals, offsets = self._by_feature(parts[::stride], feature_count)
        rows, *bits = (torch.cat(parts[first::stride])[arrivals] for first in range(1, stride))
        held = Batch(rows, offsets, bits[0].view(torch.float32) if bits else None, self._held_bags)
        return held, Paths(picked, arrivals, outgoing.lengths)

    def collect_output(self, paths: Paths, held: torch.Tensor) -> torch.Tensor:
        if not self._layout.pooled:
            return self.from_holders(paths, held.to(self._carried))
        sums = held[:, : self._held_width].to(self._carried).flatten()
        parts = self._ranks.exchange(sums, self._held_sums, self._own_sums).split(self._own_sums)
        out = sums.new_zeros(self._own.bags, self._layout.out_width)
        for part, columns in zip(parts, self._router.columns, strict=True):  # in turn, so that the bits repeat
            out.scatter_add_(1, columns.expand(len(out), -1), part.view(len(out), len(columns)))
        return self._divided(paths, out).to(self._output_dtype)

    def spread_gradient(self, paths: Paths, grad: torch.Tensor) -> torch.Tensor:
        """The gradient of the held batch's output, in fp32."""
        grad = grad.to(self._carried)
        if not self._layout.pooled:
            return self._ranks.exchange(grad[paths.picked], self._sent, self._received)[paths.arrivals].float()
        grad = self._divided(paths, grad)
        parts = [grad.gather(1, columns.expand(len(grad), -1)).flatten() for columns in self._router.columns]
        held = self._ranks.exchange(torch.cat(parts), self._own_sums, self._held_sums).float()
        shape = self._held_bags, self._local_layout.out_width
        return held.view(shape) if self._held_width else held.new_zeros(shape)

    def from_holders(self, paths: Paths, values: torch.Tensor) -> torch.Tensor:
        """From a value for each held lookup to one for each of the caller's. Skipped lookups get zeros."""
        as_received = torch.empty_like(values).index_copy_(0, paths.arrivals, values)
        as_sent = self._ranks.exchange(as_received, self._received, self._sent)
        return values.new_zeros(self._own.lookups, *values.shape[1:]).index_copy_(0, paths.picked, as_sent)

    def _by_feature(self, lengths: Sequence[torch.Tensor], feature_count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Lookups arrive rank after rank, and are wanted feature after feature. Gives that order, and its offsets."""
        if not feature_count:
            offsets = lengths[0].new_zeros(self._held_bags + 1, dtype=torch.int64)
            return offsets[:0], offsets
        by_rank = [part.view(feature_count, share.bags) for part, share in zip(lengths, self._shares, strict=True)]
        counts = torch.stack([part.sum(1) for part in by_rank])
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        arrivals = join_ranges(starts.T.flatten(), counts.T.flatten(), sum(self._received))
        return arrivals, torch.nn.functional.pad(torch.cat(by_rank, 1).flatten().cumsum(0), (1, 0))

    def _divided(self, paths: Paths, values: torch.Tensor) -> torch.Tensor:
        if self._layout.pooling != "mean":
            return values
        return values / paths.lengths.clamp(min=1).float().T[:, self._router.column_features]
