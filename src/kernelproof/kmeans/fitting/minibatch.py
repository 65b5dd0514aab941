"""`partial_fit`: Sculley's mini-batch k-means, in which a centre is the weighted mean of every row it was given."""

from typing import NamedTuple

import torch

from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans import dispatch, reference
from kernelproof.kmeans.fitting import whole
from kernelproof.kmeans.fitting.options import Options
from kernelproof.kmeans.init.initializer import Initializer
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.points import Points, centre_dtype_of
from kernelproof.kmeans.inputs.source import Source, spans
from kernelproof.kmeans.inputs.stats import LABELS_AT_ONCE


class State(NamedTuple):
    centres: torch.Tensor  # [B, K, d]
    # What the centres are rounded from. It is float64, since float32 would round a late batch's small share away.
    # Under the cosine metric it is a mean of unit vectors, and so shorter than the centre.
    means: torch.Tensor
    totals: torch.Tensor  # float64 [B, K]: the weight behind each mean


def step(
    source: Source, weights: torch.Tensor | None, columns: list[str], options: Options, ranks: Ranks, past: State | None
) -> tuple[State, torch.Tensor, torch.Tensor]:
    """Adds each row to the mean of its nearest centre. Also returns the rows' labels and inertia after that."""
    options = options._replace(checkpoint=None, init=options.init if past is None else past.centres.squeeze(0))
    whole.agree(source, options, ranks, fitted=past is not None)
    data, initializer, _ = whole.begin(source, weights, columns, options, ranks)
    weight_factor = torch.as_tensor(data.normalise_weights(), dtype=torch.float64, device=data.device)
    past = past or at_centres(_best_start(data, initializer, options.exact), data.cosine)
    centres, means, totals = (tensor.to(data.device) for tensor in past)

    _, k, d = centres.shape
    sums = data.sum_rows(lambda rows: dispatch.sums(rows, dispatch.assign(rows, centres, options.exact), k), k, d + 1)
    added = sums[..., d] * weight_factor.view(-1, 1)
    totals = totals + added
    moved = means.lerp(sums[..., :d] / sums[..., d:], (added / totals)[..., None])
    means = data.ranks.broadcast(moved.where(added[..., None] > 0, means))
    centres = _rounded(means, centres, data.cosine)
    whole.require_finite(means if data.cosine else centres)
    labels, inertia = data.labels_and_inertia(centres, options.exact)
    return State(centres, means, totals), labels, inertia * weight_factor


def at_centres(
    centres: torch.Tensor, cosine: bool, totals: torch.Tensor | None = None, inertia: torch.Tensor | None = None
) -> State:
    """With no rows behind them, or with those of a whole fit that had these cluster weights and this inertia."""
    centres = centres.to(centre_dtype_of(centres.dtype))
    means = reference.unit_rows(centres) if cosine else centres.double()
    totals = means.new_zeros(means.shape[:2]) if totals is None else totals.to(means.device)
    if cosine and inertia is not None:
        # A mean's length is its rows' mean cosine. A whole fit knows that only over all the clusters together.
        lengths = 1 - inertia.to(means.device) / (2 * totals.sum(1))
        means = means * lengths.nan_to_num_(nan=1).clamp_(2.0**-20, 1)[:, None, None]
    return State(centres, means, totals)


def resumed(last: State, centres: torch.Tensor, cosine: bool) -> State:
    """As the last step left it, except where the caller has since moved one of the `centres`."""
    fresh = at_centres(centres.to(last.means.device), cosine, last.totals)
    return fresh._replace(means=last.means.where((fresh.centres == last.centres).all(2, keepdim=True), fresh.means))


def cluster_weights(labels: torch.Tensor, weights: torch.Tensor | None, k: int) -> torch.Tensor:
    """float64 [B, K], with the same bits every time. The label -1 is left out. Its scratch does not grow with N."""
    totals = labels.new_zeros((len(labels), k), dtype=torch.float64)
    for span in spans(labels.shape[1], max(1, LABELS_AT_ONCE // len(labels))):
        block = labels[:, span]
        if weights is None:  # whole numbers add up alike in any order
            totals.scatter_add_(1, block.clamp(min=0).long(), (block >= 0).double())
        else:
            totals += dispatch.sums(Points(weights[:, span, None].to(labels.device)), block.contiguous(), k)[..., 0]
    return totals


def _best_start(data: Dataset, initializer: Initializer, exact: bool) -> torch.Tensor:
    """For each problem, the initial centres of least inertia."""
    best = initializer.draw()
    if initializer.count > 1:
        least = data.inertia(best, exact)
        for _ in range(1, initializer.count):
            inertia = data.inertia(centres := initializer.draw(), exact)
            best, least = centres.where((inertia < least)[:, None, None], best), least.minimum(inertia)
    return data.ranks.broadcast(best.clone())


def _rounded(means: torch.Tensor, previous: torch.Tensor, cosine: bool) -> torch.Tensor:
    """Opposite points can cancel, which leaves a cluster the direction that it had."""
    if not cosine:
        return means.to(previous.dtype)
    directions = reference.unit_rows(means)
    return directions.to(previous.dtype).where(directions.isfinite(), previous)
