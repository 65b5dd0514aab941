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
from kernelproof.kmeans import budget, dispatch, pairwise
from kernelproof.kmeans.chunked import handshake
from kernelproof.kmeans.chunked.checkpoint import Checkpoint
from kernelproof.kmeans.chunked.checksum import checksum
from kernelproof.kmeans.chunked.dataset import ChunkedDataset
from kernelproof.kmeans.init.initializer import METHODS, Initializer, Seed
from kernelproof.kmeans.init.runs import Runs
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset, InMemoryDataset
from kernelproof.kmeans.inputs.points import MAX_CLUSTERS, Points
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.inputs.validation import ArrayKind, validate_centroids, validate_weights, working_device
from kernelproof.kmeans.protocol import Clusterer, column_names, warn_of_unused_clusters


class KMeans(Clusterer):
    """Lloyd's k-means with scikit-learn's interface, for torch, NumPy or CuPy data.

    Data of shape [N, d] is one problem, and [B, N, d] is B separate problems, whose results gain a leading B.
    Results are the same kind of array as the data, on its device.

    Parameters
    ----------
    n_clusters : int, default 8
        K, the number of clusters.
    init : {"k-means++", "random"} or array of shape [K, d] or [B, K, d], default "k-means++"
        How to choose the initial centres, or the centres themselves.
    n_init : int or "auto", default 1
        Runs from different initial centres; each problem keeps the run of least inertia. "auto" is 10 for "random"
        and otherwise 1. Given centres run once.
    max_iter : int, default 300
        The most iterations of one run.
    tol : float or None, default 1e-4
        A run stops once the centres' squared shifts add up to at most `tol` × the features' mean variance. 0 runs
        until nothing changes, and None runs exactly `max_iter` iterations.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Draws the initial centres. One seed on one device gives the same bits.
    device : str, int or torch.device, optional
        Where to work. None is the data's GPU or, for data on the host, the GPU if there is one.
    metric : {"euclidean", "cosine"}, default "euclidean"
        "cosine" clusters directions, and its centres have length 1.
    exact : bool, default True
        Whether every label is the nearest centre as float64 finds it. False compares in low precision.
    progress : bool, default False
        Whether to show a progress bar for each run.
    memory_limit : int, optional
        Bytes of working memory on the device. Data that exceeds it, or the GPU's free memory, is taken in chunks.
    checkpoint : str or path-like, optional
        A file that `fit` writes, and resumes from if it exists.
    checkpoint_interval : float, default 60.0
        The least seconds between writes during a run.
    process_group : torch.distributed.ProcessGroup, optional
        Every rank of it calls `fit` on its own shard of the rows. The other methods need no other rank.

    Attributes
    ----------
    cluster_centers_ : array of shape [K, d] or [B, K, d]
        float64 for float64 or integer data, and otherwise float32.
    labels_ : int32 array of shape [N] or [B, N]
        Each row's nearest centre.
    inertia_ : float, or array of shape [B]
        The weighted sum of the rows' squared distances to their centres.
    n_iter_ : int, or array of shape [B]
        The iterations of the run that was kept.
    n_features_in_ : int
        d.
    feature_names_in_ : ndarray of shape [d]
        Set only if the data's columns all have strings for names.

    Examples
    --------
    >>> km = KMeans(2, random_state=0).fit([[0, 0], [1, 0], [10, 0], [11, 0]])
    >>> sorted(km.cluster_centers_.tolist()), km.inertia_
    ([[0.5, 0.0], [10.5, 0.0]], 1.0)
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
        """Finds the centres. A failed call leaves the estimator as it was.

        Parameters
        ----------
        x : array of shape [N, d] or [B, N, d]
            Finite rows, at least `n_clusters` of them.
        y : object, optional
            Ignored. scikit-learn's pipelines pass it.
        sample_weight : float, or array of shape [N] or [B, N], optional
            Finite, non-negative weights of the rows.

        Returns
        -------
        self

        Examples
        --------
        >>> KMeans(1).fit([[0], [4]], sample_weight=[3, 1]).cluster_centers_.tolist()
        [[1.0]]
        """
        ranks = Ranks(self.process_group)
        with ranks.together():
            self._check_parameters()
            source = Source(x)
            data, kind = self._data_to_fit(source, sample_weight), source.kind
            initializer = Initializer(data, kind, int(self.n_clusters), self.init, self.n_init, self.random_state)
            options = initializer.options() | self._options(x, kind) if isinstance(data, ChunkedDataset) else {}
        if isinstance(data, ChunkedDataset):
            handshake.join(data, ranks, options)
            initializer.rng.bit_generator.state = ranks.gather_objects(initializer.rng.bit_generator.state)[0]
            self._require_rows(data.shape[1])
        if data.weights is not None and not data.global_max(data.weights).all():
            raise ValueError("sample_weight is zero for every row" + (" of a problem" if kind.batched else ""))

        tol = None if self.tol is None else float(self.tol)
        settings = int(self.max_iter), tol, bool(self.exact), bool(self.progress)
        with data.host_registered():
            checkpoint = self._checkpoint(data, options)  # which knows the weights as they were given
            weight_factor = data.normalise_weights()
            best = Runs(data, initializer, *settings, checkpoint).best_fit()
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
        """Fits, and returns `labels_`.

        Parameters
        ----------
        x, y, sample_weight
            As for `fit`.

        Returns
        -------
        int32 array of shape [N] or [B, N]

        Examples
        --------
        >>> KMeans(2, init=[[0], [9]]).fit_predict([[0], [2], [10]]).tolist()
        [0, 0, 1]
        """
        return self.fit(x, sample_weight=sample_weight).labels_

    def fit_transform(self, x: Array, y: object = None, sample_weight: Array = None) -> Array:
        """Fits, and returns `transform(x)`.

        Parameters
        ----------
        x, y, sample_weight
            As for `fit`.

        Returns
        -------
        array of shape [N, K] or [B, N, K]

        Examples
        --------
        >>> KMeans(1).fit_transform([[0], [4]]).tolist()
        [[2.0], [2.0]]
        """
        return self.fit(x, sample_weight=sample_weight).transform(x)

    def predict(self, x: Array) -> Array:
        """Each row's nearest centre, and the lowest index on a tie.

        Parameters
        ----------
        x : array of shape [N, d] or [B, N, d]
            Finite rows, with the features of the fitted data.

        Returns
        -------
        int32 array of shape [N] or [B, N]

        Examples
        --------
        >>> km = KMeans(2, init=[[0], [9]]).fit([[0], [2], [10]])
        >>> km.predict([[3], [8]]).tolist()
        [0, 1]
        """
        data, centres, kind = self._prepare(x)
        (labels,) = data.map_rows(lambda points: (dispatch.assign(points, centres, bool(self.exact)),), torch.int32)
        return kind.result(labels)

    def transform(self, x: Array) -> Array:
        """Each row's distance to each centre. The cosine metric measures between unit vectors.

        Parameters
        ----------
        x : array of shape [N, d] or [B, N, d]
            Finite rows, with the features of the fitted data.

        Returns
        -------
        array of shape [N, K] or [B, N, K]
            float64 for float64 or integer `x`, and otherwise float32.

        Examples
        --------
        >>> km = KMeans(2, init=[[0], [9]]).fit([[0], [2], [10]])
        >>> km.transform([[3]]).tolist()
        [[2.0, 7.0]]
        """
        data, centres, kind = self._prepare(x, distances=True)
        dtype, k = data.centre_dtype, centres.shape[1]
        (distances,) = data.map_rows(lambda points: (pairwise.distances(points, centres),), dtype, tail=(k,))
        return kind.result(distances)

    def score(self, x: Array, y: object = None, sample_weight: Array = None) -> Any:
        """Minus the inertia of `x`, so that more is better.

        Parameters
        ----------
        x : array of shape [N, d] or [B, N, d]
            Finite rows, with the features of the fitted data.
        y : object, optional
            Ignored. scikit-learn's pipelines pass it.
        sample_weight : float, or array of shape [N] or [B, N], optional
            Finite, non-negative weights of the rows.

        Returns
        -------
        float, or array of shape [B]

        Examples
        --------
        >>> km = KMeans(2, init=[[0], [9]]).fit([[0], [2], [10]])
        >>> km.score([[3], [9]])
        -5.0
        """
        data, centres, kind = self._prepare(x, sample_weight)

        def inertia(points: Points) -> torch.Tensor:
            labels = dispatch.assign(points, centres, bool(self.exact))
            return points.weighted_sum(dispatch.squared_distances(points, labels, centres))

        return _per_problem(-data.sum_rows(inertia), kind)

    def _prepare(
        self, x: Array, sample_weight: Array = None, distances: bool = False
    ) -> tuple[Dataset, torch.Tensor, ArrayKind]:
        self._require_fit()
        source = Source(x)
        batch, n, d = source.shape
        if not batch or (not n and self.process_group is None):
            raise ValueError("x has no rows")
        self._require_same_features(x, d)
        work = budget.Work(self.cluster_centers_.shape[-2], chunked=not n, distances=distances)
        data = self._place(source, sample_weight, work)
        centres = validate_centroids(self.cluster_centers_, data.placeholder(), source.kind, "cluster_centers_")
        return data, centres, source.kind

    def _data_to_fit(self, source: Source, sample_weight: Array) -> InMemoryDataset | ChunkedDataset:
        if source.shape[0] == 0:
            raise ValueError(f"x is a batch of no problems: its shape is {list(source.shape)}")
        if self.process_group is None:  # before any memory is planned or filled
            self._require_rows(source.shape[1])
        plusplus = isinstance(self.init, str) and self.init == "k-means++"
        chunked = self.process_group is not None or self.checkpoint is not None
        return self._place(source, sample_weight, budget.Work(int(self.n_clusters), plusplus=plusplus, chunked=chunked))

    def _place(self, source: Source, sample_weight: Array, work: budget.Work) -> InMemoryDataset | ChunkedDataset:
        """Whole on the device if it fits, and otherwise where it lies."""
        if self.memory_limit is not None:
            check_integer("memory_limit", self.memory_limit, 1)
        source.check_integers()
        limit = None if self.memory_limit is None else int(self.memory_limit)
        kind, device, cosine = source.kind, working_device(self.device, source.kind), stats.is_cosine(self.metric)
        plan = budget.plan(source, device, limit, work._replace(weighted=sample_weight is not None, cosine=cosine))
        if plan.resident and not work.chunked:
            values = source.read(slice(None), device)
            return InMemoryDataset(
                stats.checked_points(values, kind, cosine, validate_weights(sample_weight, values, kind))
            )
        return ChunkedDataset(source, validate_weights(sample_weight, source.placeholder(), kind), cosine, device, plan)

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

    def _options(self, x: Array, kind: ArrayKind) -> dict[str, Any]:
        """What ranks must agree on besides the initialization, and a checkpoint too, as plain values."""
        return {
            "max_iter": int(self.max_iter),
            "tol": None if self.tol is None else float(self.tol),
            "metric": self.metric,
            "exact": bool(self.exact),
            "having a checkpoint": self.checkpoint is not None,
            "the number of dimensions of x": 2 + kind.batched,
            "the column names": column_names(x),
        }

    def _checkpoint(self, data: Dataset, options: dict[str, Any]) -> Checkpoint | None:
        if self.checkpoint is None or not isinstance(data, ChunkedDataset):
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


def _per_problem(numbers: torch.Tensor, kind: ArrayKind) -> Any:
    return kind.result(numbers) if kind.batched else numbers.item()
