"""`fit`, from checked options to the best run's centres and every row's label."""

import math
from dataclasses import replace
from typing import Any

import torch

from kernelproof._utils.io import absolute
from kernelproof.gpu.ranks import Ranks, require_same
from kernelproof.kmeans import budget
from kernelproof.kmeans.chunked import handshake
from kernelproof.kmeans.chunked.checkpoint import Checkpoint
from kernelproof.kmeans.chunked.checksum import checksum
from kernelproof.kmeans.chunked.dataset import ChunkedDataset
from kernelproof.kmeans.fitting import sample
from kernelproof.kmeans.fitting.options import Options
from kernelproof.kmeans.init.initializer import Initializer
from kernelproof.kmeans.init.runs import Runs
from kernelproof.kmeans.inputs.dataset import Dataset, InMemoryDataset
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.lloyd import Fit


def fit(source: Source, weights: torch.Tensor | None, columns: list[str], options: Options, ranks: Ranks) -> Fit:
    """It is a collective, as are the other functions here."""
    agree(source, options, ranks)
    drawn = sample.draw(source, weights, options, ranks) if options.max_points_per_centroid else None
    if drawn is None:
        return _best_run(source, weights, columns, options, ranks)
    trained = _best_run(*drawn, columns, options, ranks)
    centres, n_iter = trained.centroids, trained.n_iter
    del trained, drawn
    with ranks.together():
        data = options.placement.place(source, weights, budget.Work(options.k, chunked=not source.shape[1]))
        labels, inertia = data.labels_and_inertia(centres, options.exact)
    return Fit(centres, labels, ranks.sum(inertia), n_iter)


def agree(source: Source, options: Options, ranks: Ranks, fitted: bool = False) -> None:
    """On what decides the collectives ahead, and that there are rows enough, before any memory is planned or filled."""
    batch, n, _ = source.shape
    if ranks.group is not None:
        own = {
            "the number of problems": batch,
            "n_clusters": options.k,
            "verbose": options.verbose,
            "max_points_per_centroid": options.max_points_per_centroid,
            "being fitted": fitted,
        }
        everyone = ranks.gather_objects((n, own))
        require_same({rank: theirs for rank, (_, theirs) in enumerate(everyone)})
        n = sum(rows for rows, _ in everyone)
    if not batch:
        raise ValueError(f"x is a batch of no problems: its shape is {list(source.shape)}")
    if fitted and not n:
        raise ValueError("x has no rows")
    if not fitted and n < options.k:
        raise ValueError(f"n_clusters={options.k} is more than the rows of x, n_samples={n}")


def begin(
    source: Source, weights: torch.Tensor | None, columns: list[str], options: Options, ranks: Ranks
) -> tuple[InMemoryDataset | ChunkedDataset, Initializer, dict[str, Any]]:
    """The rows on their device, joined to the other ranks'; the initializer; and what identifies a chunked fit."""
    chunked = ranks.group is not None or options.checkpoint is not None
    work = budget.Work(options.k, plusplus=options.plusplus, chunked=chunked)
    with ranks.together():
        data = options.placement.place(source, weights, work)
        initializer = Initializer(data, source, options.k, options.init, options.n_init, options.seed, options.copy_x)
        identity = initializer.options() | _identity(source, columns, options) if chunked else {}
    if ranks.group is not None:
        assert isinstance(data, ChunkedDataset)
        handshake.join(data, ranks, identity)
        initializer.state = ranks.gather_objects(initializer.state)[0]
    if data.weights is not None and not data.global_max(data.weights).all():
        raise ValueError("sample_weight is zero for every row" + (" of a problem" if source.kind.batched else ""))
    return data, initializer, identity


def require_finite(centres: torch.Tensor) -> None:
    if not math.isfinite(torch.linalg.vector_norm(centres, math.inf)):
        raise ValueError("a cluster's weighted sum overflows float64: scale x or sample_weight down")


def _best_run(source: Source, weights: torch.Tensor | None, columns: list[str], options: Options, ranks: Ranks) -> Fit:
    data, initializer, identity = begin(source, weights, columns, options, ranks)
    with data.host_registered():
        checkpoint = _checkpoint(data, identity, options)  # which knows the weights as they were given
        weight_factor = data.normalise_weights()
        settings = options.max_iter, options.tol, options.exact, options.progress, options.verbose
        best = Runs(data, initializer, *settings, weight_factor, checkpoint, options.prune).best_fit()
    if best.centroids.dtype == torch.float64:  # narrower data cannot overflow its float64 sums
        require_finite(best.centroids)
    return replace(best, inertia=best.inertia * weight_factor) if torch.is_tensor(weight_factor) else best


def _identity(source: Source, columns: list[str], options: Options) -> dict[str, Any]:
    """What ranks must agree on besides the initialization, and a checkpoint too, as plain values."""
    return {
        "max_iter": options.max_iter,
        "tol": options.tol,
        "metric": options.placement.metric,
        "exact": options.exact,
        "max_points_per_centroid": options.max_points_per_centroid,
        "having a checkpoint": options.checkpoint is not None,
        "the number of dimensions of x": 2 + source.kind.batched,
        "the column names": columns,
    }


def _checkpoint(data: Dataset, identity: dict[str, Any], options: Options) -> Checkpoint | None:
    if options.checkpoint is None or not isinstance(data, ChunkedDataset):
        return None
    contents = {
        "the shape of x": list(data.shape),
        "the dtype of x": str(data.dtype),
        "the checksum of x and sample_weight": checksum(data),
    }
    return Checkpoint(absolute(options.checkpoint), options.checkpoint_interval, identity | contents, data.ranks)
