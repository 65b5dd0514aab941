"""Sorts a rank's lookups by the rank that holds their rows. The host does not wait."""

from typing import NamedTuple

import torch

from kernelproof.tbe.batch import Batch, offsets_are_monotonic
from kernelproof.tbe.layout import Layout
from kernelproof.tbe.reference import bag_bounds
from kernelproof.tbe.sharded.placement import Placement


class Outgoing(NamedTuple):
    order: torch.Tensor  # places in the indices, holder after holder. Skipped lookups come last
    rows: torch.Tensor  # in that order, counted from the start of the holder's shard
    counts: torch.Tensor  # of lookups, by holder
    held_lengths: torch.Tensor  # of bags, by holder, feature of that holder, and bag
    lengths: torch.Tensor  # of whole bags, as [feature, bag]
    monotonic: torch.Tensor  # if the offsets are not, every lookup is skipped


class Router:
    """A placement as tensors on one device."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        layout, self.placement, self.device = placement.layout, placement, device
        by_table = layout.rows, placement.blocks, placement.first_ranks
        self._by_feature = torch.tensor(by_table, device=device)[:, list(layout.feature_tables)]

        # A slot is one feature on one of its holders.
        slots = [(feature, rank) for rank, features in enumerate(placement.features) for feature in features]
        self._slot_count = len(slots)
        self._slots = torch.zeros(len(layout.feature_tables), placement.size, dtype=torch.int64, device=device)
        self._slots[torch.tensor(slots, device=device).unbind(1)] = torch.arange(len(slots), device=device)

        widths = torch.tensor([layout.widths[table] for table in layout.feature_tables], device=device)
        self.column_features = torch.repeat_interleave(widths)
        self.columns = [  # of the output, by the rank that adds to them
            torch.isin(self.column_features, widths.new_tensor(features)).nonzero()[:, 0]
            for features in placement.features
        ]

    def sort(self, batch: Batch) -> Outgoing:
        layout, ranks, monotonic = self.placement.layout, self.placement.size, offsets_are_monotonic(batch)
        feature_count, offsets, size = len(layout.feature_tables), batch.offsets.long() * monotonic, batch.size
        if size and not layout.pooled:  # only the features' bounds matter
            offsets, size = offsets[::size].contiguous(), 1
        bags = torch.searchsorted(offsets, torch.arange(len(batch.indices), device=self.device), right=True) - 1
        features = (bags // max(size, 1)).clamp(0, feature_count - 1)
        rows, blocks, first_ranks = self._by_feature[:, features]
        good = (bags >= 0) & (bags < feature_count * size) & (batch.indices >= 0) & (batch.indices < rows)
        indices = batch.indices * good
        holders = first_ranks + indices // blocks

        held_bags = (self._slots[features, holders] - features) * size + bags
        held_lengths = torch.zeros(self._slot_count * size, dtype=torch.int32, device=self.device)
        held_lengths.index_add_(0, held_bags * good, good.int())
        holders, order = holders.masked_fill(~good, ranks).int().sort(stable=True)
        counts = torch.searchsorted(holders, torch.arange(ranks + 1, dtype=torch.int32, device=self.device)).diff()
        lengths = offsets.diff().view(feature_count, size)
        return Outgoing(order, (indices % blocks).int()[order], counts, held_lengths, lengths, monotonic)


def join_ranges(starts: torch.Tensor, lengths: torch.Tensor, total: int) -> torch.Tensor:
    """The integers of each range in turn. `total` is the sum of the lengths."""
    ends, places = lengths.cumsum(0), torch.arange(total, device=starts.device)
    return places + (starts + lengths - ends)[torch.searchsorted(ends, places, right=True)]


def make_monotonic(layout: Layout, batch: Batch) -> tuple[Batch, int]:
    """For offsets that do not rise: a batch with the same output whose offsets do, and the old ones' errors.

    The host waits.
    """
    starts, ends, errors = bag_bounds(layout, batch)
    if not layout.pooled:
        return Batch(batch.indices, torch.cat([starts[:1, 0], ends[:, 0]]), None, 1), errors
    lengths = (ends - starts).flatten()
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    places = join_ranges(starts.flatten(), lengths, int(offsets[-1]))
    weights = None if batch.weights is None else batch.weights[places]
    return Batch(batch.indices[places], offsets, weights, batch.size), errors
