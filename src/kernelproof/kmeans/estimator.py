"""The public estimator."""

import math
import os
from numbers import Real
from typing import Any, Self

import numpy as np
import torch

from kernelproof._utils.arrays import Array, Device
from kernelproof._utils.io import absolute
from kernelproof._utils.validation import check_flag, check_integer
from kernelproof.gpu.ranks import Group, Ranks
from kernelproof.kmeans import dispatch, pairwise
from kernelproof.kmeans.chunked import budget, handshake
from kernelproof.kmeans.chunked.checkpoint import Checkpoint
from kernelproof.kmeans.chunked.checksum import checksum
from kernelproof.kmeans.chunked.dataset import Share
from kernelproof.kmeans.init.initializer import METHODS, Seed, Starts
from kernelproof.kmeans.init.runs import Restarts
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Data, InMemory
from kernelproof.kmeans.inputs.points import MAX_CLUSTERS, Points
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.inputs.validation import Kind, accept_centroids, accept_weights, working_device
from kernelproof.kmeans.protocol import Clusterer, column_names, warn_of_unused_clusters


class KMeans(Clusterer):
    """Lloyd's k-means with scikit-learn's interface, for torch, NumPy or CuPy data of shape [N, d] or [B, N, d].

    `init` is "k-means++", "random" or the starting centres. A fit stops once the centres' squared shifts add up to at
    most `tol` times the data's mean variance: 0 runs until nothing changes, and None runs exactly `max_iter`
    iterations. `device=None` works on the data's GPU, or for data on the host, on the GPU if there is one.

    Host data that does not fit the GPU, or `memory_limit` bytes, is streamed in chunks. `checkpoint` is a file that
    `fit` resumes from, and writes every `checkpoint_interval` seconds. With a `process_group`, every rank calls `fit`
    on its share of the rows; the other methods need no other rank.

    `fit` sets `cluster_centers_`, `labels_`, `inertia_` and `n_iter_`, in the data's kind of array. The last two are
    plain numbers unless the data is batched. Centres are float32 for data of that width or less, and float64 for
    float64 and integers.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        init: str | Array = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float | None = 1e-4,
        random_state: Seed = None,
        device: Device = None,
        *,
        metric: str = "euclidean",
        exact: bool = True,
        progress: bool = False,
        memory_limit: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_interval: float = 60.0,
        process_group: Group = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.metric = metric
        self.exact = exact
        self.progress = progress
        self.memory_limit = memory_limit
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval
        self.process_group = process_group

    def fit(self, x: Array, y: object = None, sample_weight: Array = None) -> Self:
        """Here and in the other methods, `y` is accepted for scikit-learn's pipelines and has no effect."""
        ranks = Ranks(self.process_group)
        with ranks.together():
            self._check_parameters()
            source = Source(x)
            data, kind = self._data_to_fit(source, sample_weight), source.kind
            starts = Starts(data, kind, int(self.n_clusters), self.init, self.n_init, self.random_state)
            options = starts.options() | self._options(x, kind) if isinstance(data, Share) else {}
        if isinstance(data, Share):
            handshake.join(data, ranks, options)
            starts.rng.bit_generator.state = ranks.gather_objects(starts.rng.bit_generator.state)[0]
            self._require_rows(data.shape[1])
        if data.weights is not None and not data.largest(data.weights).all():
            raise ValueError("sample_weight is zero for every row" + (" of a problem" if kind.batched else ""))

        tol = None if self.tol is None else float(self.tol)
        settings = int(self.max_iter), tol, bool(self.exact), bool(self.progress)
        with data.ready_for_many_passes():
            checkpoint = self._checkpoint(data, options)  # which knows the weights as they were given
            weight_factor = data.normalise_weights()
            best = Restarts(data, starts, *settings, checkpoint).best_fit()
        if not best.centroids.isfinite().all():
            raise ValueError("a cluster's weighted sum overflows float64: scale x or sample_weight down")
        k = int(self.n_clusters)
        used = ranks.sum(stats.clusters_used(best.labels, k).int())
        warn_of_unused_clusters(used.count_nonzero(1).tolist(), k, kind.batched)

        centres, labels = kind.result(best.centroids), kind.result(best.labels)
        inertia = _per_problem(best.inertia * weight_factor, kind)
        n_iter = kind.result(torch.tensor(best.n_iter, device="cpu")) if kind.batched else best.n_iter[0]
        self.cluster_centers_, self.labels_, self.inertia_, self.n_iter_ = centres, labels, inertia, n_iter
        self._remember_features(x, data.shape[2])
        return self

    def fit_predict(self, x: Array, y: object = None, sample_weight: Array = None) -> Array:
        return self.fit(x, sample_weight=sample_weight).labels_

    def fit_transform(self, x: Array, y: object = None, sample_weight: Array = None) -> Array:
        return self.fit(x, sample_weight=sample_weight).transform(x)

    def predict(self, x: Array) -> Array:
        """Each row's nearest centre: int32 [N] or [B, N]."""
        data, centres, kind = self._accept(x)
        (labels,) = data.per_row(lambda points: (dispatch.assign(points, centres, bool(self.exact)),), torch.int32)
        return kind.result(labels)

    def transform(self, x: Array) -> Array:
        """Each row's distance to each centre: [N, K] or [B, N, K]. The cosine metric measures between unit vectors."""
        data, centres, kind = self._accept(x, distances=True)
        dtype, k = data.centre_dtype, centres.shape[1]
        (distances,) = data.per_row(lambda points: (pairwise.distances(points, centres),), dtype, tail=(k,))
        return kind.result(distances)

    def score(self, x: Array, y: object = None, sample_weight: Array = None) -> Any:
        """Minus the inertia of `x`, so that more is better: a number, or [B] for a batch."""
        data, centres, kind = self._accept(x, sample_weight)

        def inertia(points: Points) -> torch.Tensor:
            labels = dispatch.assign(points, centres, bool(self.exact))
            return points.weighted_sum(dispatch.squared_distances(points, labels, centres))

        return _per_problem(-data.total(inertia), kind)

    def _accept(
        self, x: Array, sample_weight: Array = None, distances: bool = False
    ) -> tuple[Data, torch.Tensor, Kind]:
        self._require_fit()
        source = Source(x)
        batch, n, d = source.shape
        if not batch or (not n and self.process_group is None):
            raise ValueError("x has no rows")
        self._require_same_features(x, d)
        work = budget.Work(self.cluster_centers_.shape[-2], shared=not n, distances=distances)
        data = self._place(source, sample_weight, work)
        centres = accept_centroids(self.cluster_centers_, data.outline(), source.kind, "cluster_centers_")
        return data, centres, source.kind

    def _data_to_fit(self, source: Source, sample_weight: Array) -> Data:
        if source.shape[0] == 0:
            raise ValueError(f"x is a batch of no problems: its shape is {list(source.shape)}")
        if self.process_group is None:  # before any memory is planned or filled
            self._require_rows(source.shape[1])
        pooled = isinstance(self.init, str) and self.init == "k-means++"
        shared = self.process_group is not None or self.checkpoint is not None
        return self._place(source, sample_weight, budget.Work(int(self.n_clusters), pooled=pooled, shared=shared))

    def _place(self, source: Source, sample_weight: Array, work: budget.Work) -> Data:
        """On the device in one piece if it fits, and otherwise where it lies."""
        if self.memory_limit is not None:
            check_integer("memory_limit", self.memory_limit, 1)
        source.check_integers()
        limit = None if self.memory_limit is None else int(self.memory_limit)
        kind, device, cosine = source.kind, working_device(self.device, source.kind), stats.is_cosine(self.metric)
        plan = budget.plan(source, device, limit, work._replace(weighted=sample_weight is not None, cosine=cosine))
        if plan.resident and not work.shared:
            values = source.read(slice(None), device)
            return InMemory(stats.checked_points(values, kind, cosine, accept_weights(sample_weight, values, kind)))
        return Share(source, accept_weights(sample_weight, source.outline(), kind), cosine, device, plan)

    def _require_rows(self, n: int) -> None:
        if n < self.n_clusters:
            raise ValueError(f"n_clusters={self.n_clusters} is more than the rows of x, n_samples={n}")

    def _check_parameters(self) -> None:
        check_integer("n_clusters", self.n_clusters, 1, MAX_CLUSTERS)
        check_integer("max_iter", self.max_iter, 1)
        if self.n_init != "auto":
            check_integer("n_init", self.n_init, 1)
        if callable(self.init) or (isinstance(self.init, str) and self.init not in METHODS):
            raise ValueError(f'init must be "k-means++", "random" or an array of centres, not {self.init!r}')
        if self.tol is not None:
            _check_amount("tol", self.tol, "a number or None")
        _check_amount("checkpoint_interval", self.checkpoint_interval, "a number of seconds")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a path or None, not {self.checkpoint!r}")
        seed = self.random_state
        if seed is not None and not isinstance(seed, np.random.Generator | np.random.RandomState):
            check_integer("random_state", seed, 0)
        check_flag("exact", self.exact)
        check_flag("progress", self.progress)
        stats.is_cosine(self.metric)

    def _options(self, x: Array, kind: Kind) -> dict[str, Any]:
        """What ranks must agree on besides the starts, and a checkpoint too, as plain values."""
        return {
            "max_iter": int(self.max_iter),
            "tol": None if self.tol is None else float(self.tol),
            "metric": self.metric,
            "exact": bool(self.exact),
            "having a checkpoint": self.checkpoint is not None,
            "the number of dimensions of x": 2 + kind.batched,
            "the column names": column_names(x),
        }

    def _checkpoint(self, data: Data, options: dict[str, Any]) -> Checkpoint | None:
        if self.checkpoint is None or not isinstance(data, Share):
            return None
        contents = {
            "the shape of x": list(data.shape),
            "the dtype of x": str(data.dtype),
            "the checksum of x and sample_weight": checksum(data),
        }
        return Checkpoint(absolute(self.checkpoint), float(self.checkpoint_interval), options | contents, data.ranks)


def _check_amount(name: str, value: Any, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {expected}, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")


def _per_problem(numbers: torch.Tensor, kind: Kind) -> Any:
    return kind.result(numbers) if kind.batched else numbers.item()
