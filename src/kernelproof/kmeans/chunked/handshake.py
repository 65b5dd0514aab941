"""Checks that the ranks were asked for the same fit, before any of them begins it."""

from typing import Any

from kernelproof.gpu.ranks import Ranks, require_same
from kernelproof.kmeans.chunked.dataset import ChunkedDataset


def join(data: ChunkedDataset, ranks: Ranks, options: dict[str, Any]) -> None:
    """Makes `data` this rank's shard. If the ranks differ in `options` or in their kind of data, all raise."""
    batch, n, d = data.shape
    options = {"the number of features": d, "the number of problems": batch, **options}
    # An empty shard is often made without a thought for these.
    contents: dict[str, Any] = {"the dtype of x": data.dtype, "having sample_weight": data.weights is not None}
    everyone = ranks.gather_objects((n, options, contents))
    holders = {rank: theirs for rank, (rows, _, theirs) in enumerate(everyone) if rows} or {ranks.rank: contents}
    require_same({rank: theirs for rank, (_, theirs, _) in enumerate(everyone)})
    require_same(holders)
    data.join(ranks, [rows for rows, _, _ in everyone], *holders[min(holders)].values())
