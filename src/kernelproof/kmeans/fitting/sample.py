"""The rows to train on, for `max_points_per_centroid`."""

import numpy as np
import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans.fitting.options import Options
from kernelproof.kmeans.init.initializer import generator
from kernelproof.kmeans.inputs.source import Source


def draw(
    source: Source, weights: torch.Tensor | None, options: Options, ranks: Ranks
) -> tuple[Source, torch.Tensor | None] | None:
    """This rank's part of the sample, with its weights; None if all the rows are to be used. It is a collective.

    Rows with weight are drawn uniformly and without replacement, and keep their order and their weights.
    """
    assert options.max_points_per_centroid
    batch, n, _ = source.shape
    size = options.k * options.max_points_per_centroid
    has_weight = None if weights is None or weights.all() else (weights > 0).cpu().numpy()
    counts = np.full(batch, n) if has_weight is None else has_weight.sum(1)
    rows_by_rank, counts_by_rank = map(np.array, zip(*ranks.gather_objects((n, counts)), strict=True))
    totals = counts_by_rank.sum(0)
    if rows_by_rank.sum() <= size or totals.max() < options.k:
        return None

    # A checkpoint is of one sample, which a later attempt must draw again.
    seed = 0 if options.seed is None and options.checkpoint is not None else options.seed
    rng = np.random.default_rng(ranks.gather_objects(generator(seed).integers(2**63))[0])
    # Problems of as many rows share a draw, which for a large batch would otherwise take longer than the fit.
    drawn = {
        total: np.sort(rng.choice(total, min(size, total), replace=False, shuffle=False)) for total in np.unique(totals)
    }
    firsts = counts_by_rank[: ranks.rank].sum(0)
    own = []
    for problem, (total, first, count) in enumerate(zip(totals, firsts, counts, strict=True)):
        places = drawn[total][slice(*drawn[total].searchsorted([first, first + count]))] - first
        own.append(torch.from_numpy(places if has_weight is None else has_weight[problem].nonzero()[0][places]))

    # A problem with fewer rows than the others is filled up with rows of no weight.
    rows = torch.nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=-1)
    if weights is not None:
        places = rows.to(weights.device)
        weights = weights.gather(1, places.clamp(min=0)).masked_fill_(places < 0, 0)
    return source.subset(rows.clamp(min=0)), weights
