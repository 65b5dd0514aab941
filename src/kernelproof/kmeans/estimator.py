"""The public estimator."""

import os
from typing import Any, Self

import torch

from kernelproof._utils.arrays import Array, Device, as_tensor
from kernelproof.gpu.ranks import Group, Ranks
from kernelproof.kmeans import budget, dispatch, pairwise
from kernelproof.kmeans.fitting import minibatch, whole
from kernelproof.kmeans.fitting.options import Options, options_of
from kernelproof.kmeans.fitting.placement import Placement, checked_weights, open_source
from kernelproof.kmeans.init.initializer import Init, Seed
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.inputs.validation import ArrayKind, validate_centroids
from kernelproof.kmeans.protocol import (
    Clusterer,
    column_names,
    warn_of_idle_options,
    warn_of_unused_clusters,
    x_in_either_case,
)


@x_in_either_case
class KMeans(Clusterer):
    """Lloyd's k-means with scikit-learn's interface, for torch, NumPy or CuPy data.

    Data of shape [N, d] is one problem, and [B, N, d] is B separate problems, whose results gain a leading B.
    Results are the same kind of array as the data, on its device. A SciPy sparse matrix is made dense a chunk at a
    time, and a list of `.npy` files is one data set; both get NumPy results.

    Parameters
    ----------
    n_clusters : int, default 8
        K, the number of clusters.
    init : {"k-means++", "random"}, array of shape [K, d] or [B, K, d], or callable, default "k-means++"
        How to choose the initial centres, the centres themselves, or `init(X, n_clusters, random_state)`, which
        returns one problem's.
    n_init : int or "auto", default 1
        Runs from different initial centres; each problem keeps the run of least inertia. "auto" is 10 for "random"
        or a callable, and otherwise 1. Given centres run once.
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
    prune : bool, default True
        Whether a fit in a GPU's memory skips the work that cannot change its result. The bits are the same either way.
    max_points_per_centroid : int, optional
        As in FAISS: `fit` trains on a random sample of at most this many rows per cluster, and then labels all rows.
    algorithm : {"lloyd", "elkan"}, default "lloyd"
        scikit-learn's names for two ways to one result. Both run the same here.
    copy_x : bool, default True
        Whether a callable `init` gets a copy of the data, which it may change. Nothing else writes to the data.
    verbose : int or bool, default 0
        Whether to print each iteration's inertia, which costs a pass over the data.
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
    n_steps_ : int
        Set by `partial_fit`: its calls since the last `fit`.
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

    # What `partial_fit` goes on from: the fields of its last `minibatch.State`. `fit` sets at most the totals.
    _centres: torch.Tensor | None = None
    _means: torch.Tensor | None = None
    _totals: torch.Tensor | None = None

    def __init__(
        self,
        n_clusters: int = 8,
        init: Init = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float | None = 1e-4,
        random_state: Seed = None,
        device: Device = None,
        *,
        metric: str = "euclidean",
        exact: bool = True,
        prune: bool = True,
        max_points_per_centroid: int | None = None,
        algorithm: str = "lloyd",
        copy_x: bool = True,
        verbose: int | bool = 0,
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
        self.prune = prune
        self.max_points_per_centroid = max_points_per_centroid
        self.algorithm = algorithm
        self.copy_x = copy_x
        self.verbose = verbose
        self.progress = progress
        self.memory_limit = memory_limit
        self.checkpoint = checkpoint
        self.checkpoint_interval = checkpoint_interval
        self.process_group = process_group

    def fit(self, X: Array, y: object = None, sample_weight: Array = None) -> Self:
        """Finds the centres. A failed call leaves the estimator as it was.

        Parameters
        ----------
        X : array of shape [N, d] or [B, N, d], sparse matrix, or the paths of .npy files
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
            options, source, columns = options_of(self), open_source(X), column_names(X)
            weights = checked_weights(sample_weight, source)
            warn_of_idle_options(self)
        best, kind = whole.fit(source, weights, columns, options, ranks), source.kind
        used = stats.clusters_used(best.labels, options.k)
        totals = None  # `partial_fit` can count the labels itself, if they are all the rows' and weigh the same
        if weights is not None or ranks.group is not None:
            totals = ranks.sum(minibatch.cluster_weights(best.labels, weights, options.k))
            used = ranks.sum(used.int())
        warn_of_unused_clusters(used.cpu().numpy(), options.k, kind.batched)

        results = kind.result(best.centroids), kind.result(best.labels), _per_problem(best.inertia, kind)
        self.n_iter_ = kind.result(torch.tensor(best.n_iter, device="cpu")) if kind.batched else best.n_iter[0]
        self.cluster_centers_, self.labels_, self.inertia_ = results
        self._centres, self._means, self._totals = None, None, totals
        self.__dict__.pop("n_steps_", None)
        self._remember_features(columns, source.shape[2])
        return self

    def partial_fit(self, X: Array, y: object = None, sample_weight: Array = None) -> Self:
        """Moves each centre to the weighted mean of all the rows that were nearest to it, in this call or before.

        The first call takes the initial centres from its rows, unless `fit` came before it. `labels_` and `inertia_`
        are for this call's rows and the new centres. A failed call leaves the estimator as it was.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`. Only the first call needs `n_clusters` rows.

        Returns
        -------
        self

        Examples
        --------
        >>> km = KMeans(2, init=[[0], [9]]).partial_fit([[0], [2], [10]])
        >>> km.partial_fit([[4]]).cluster_centers_.tolist()
        [[2.0], [10.0]]
        """
        ranks = Ranks(self.process_group)
        with ranks.together():
            options, source, columns = options_of(self), open_source(X), column_names(X)
            weights = checked_weights(sample_weight, source)
            past = self._past(X, source, options) if self.__sklearn_is_fitted__() else None
            if past is None:
                warn_of_idle_options(self)
        state, labels, inertia = minibatch.step(source, weights, columns, options, ranks, past)

        kind = source.kind
        results = kind.result(state.centres.clone()), kind.result(labels), _per_problem(inertia, kind)
        self.cluster_centers_, self.labels_, self.inertia_ = results
        self._centres, self._means, self._totals = state
        self.n_steps_: int = getattr(self, "n_steps_", 0) + 1
        if past is None:
            self._remember_features(columns, source.shape[2])
        return self

    def fit_predict(self, X: Array, y: object = None, sample_weight: Array = None) -> Array:
        """Fits, and returns `labels_`.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        int32 array of shape [N] or [B, N]

        Examples
        --------
        >>> KMeans(2, init=[[0], [9]]).fit_predict([[0], [2], [10]]).tolist()
        [0, 0, 1]
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Array, y: object = None, sample_weight: Array = None) -> Array:
        """Fits, and returns `transform(X)`.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        array of shape [N, K] or [B, N, K]

        Examples
        --------
        >>> KMeans(1).fit_transform([[0], [4]]).tolist()
        [[2.0], [2.0]]
        """
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Array) -> Array:
        """Each row's nearest centre, and the lowest index on a tie.

        Parameters
        ----------
        X : array of shape [N, d] or [B, N, d], sparse matrix, or the paths of .npy files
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
        data, centres, kind = self._prepare(X)
        (labels,) = data.map_rows(lambda points: (dispatch.assign(points, centres, bool(self.exact)),), torch.int32)
        return kind.result(labels)

    def transform(self, X: Array) -> Array:
        """Each row's distance to each centre. The cosine metric measures between unit vectors.

        Parameters
        ----------
        X : array of shape [N, d] or [B, N, d], sparse matrix, or the paths of .npy files
            Finite rows, with the features of the fitted data.

        Returns
        -------
        array of shape [N, K] or [B, N, K]
            float64 for float64 or integer `X`, and otherwise float32.

        Examples
        --------
        >>> km = KMeans(2, init=[[0], [9]]).fit([[0], [2], [10]])
        >>> km.transform([[3]]).tolist()
        [[2.0, 7.0]]
        """
        data, centres, kind = self._prepare(X, distances=True)
        dtype, k = data.centre_dtype, centres.shape[1]
        (distances,) = data.map_rows(lambda points: (pairwise.distances(points, centres),), dtype, tail=(k,))
        return kind.result(distances)

    def score(self, X: Array, y: object = None, sample_weight: Array = None) -> Any:
        """Minus the inertia of `X`, so that more is better.

        Parameters
        ----------
        X : array of shape [N, d] or [B, N, d], sparse matrix, or the paths of .npy files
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
        data, centres, kind = self._prepare(X, sample_weight)
        return _per_problem(-data.inertia(centres, bool(self.exact)), kind)

    def __setstate__(self, state: dict[str, Any]) -> None:
        KMeans.__init__(self)  # a parameter that is newer than the pickle has its default
        super().__setstate__(state)

    def _prepare(
        self, x: Array, sample_weight: Array = None, distances: bool = False
    ) -> tuple[Dataset, torch.Tensor, ArrayKind]:
        self._require_fit()
        source = open_source(x)
        batch, n, d = source.shape
        if not batch or (not n and self.process_group is None):
            raise ValueError("x has no rows")
        self._require_same_features(x, d)
        work = budget.Work(self._n_features_out, chunked=not n, distances=distances)
        placement = Placement(self.device, self.metric, self.memory_limit)
        data = placement.place(source, checked_weights(sample_weight, source), work)
        centres = validate_centroids(self.cluster_centers_, data.placeholder(), source.kind, "cluster_centers_")
        return data, centres, source.kind

    def _past(self, x: Array, source: Source, options: Options) -> minibatch.State:
        """What `partial_fit` goes on from."""
        batch, _, d = source.shape
        self._require_same_features(x, d)
        centres, cosine = as_tensor(self.cluster_centers_, "cluster_centers_"), options.placement.cosine
        if centres.shape != (expected := (batch, options.k, d)[not source.kind.batched :]):
            raise ValueError(
                f"x and n_clusters={options.k} call for centres {list(expected)}, but cluster_centers_ is "
                f"{list(centres.shape)}: call fit, or clone the estimator, to start afresh"
            )
        centres, totals = centres.reshape(batch, options.k, d).contiguous(), self._totals
        if totals is None and hasattr(self, "n_iter_"):
            if getattr(self, "labels_", None) is None:
                raise ValueError("partial_fit weighs the centres of a fit by its labels_, which have been removed")
            labels = as_tensor(self.labels_, "labels_").reshape(batch, -1)
            if labels.numel() and labels.max() < options.k:
                totals = minibatch.cluster_weights(labels, None, options.k)
        if totals is None or totals.shape != centres.shape[:2]:  # the caller set the centres
            return minibatch.at_centres(centres, cosine)
        if self._centres is not None and self._means is not None:
            return minibatch.resumed(minibatch.State(self._centres, self._means, totals), centres, cosine)
        return minibatch.at_centres(centres, cosine, totals, as_tensor(self.inertia_, "inertia_"))


def _per_problem(numbers: torch.Tensor, kind: ArrayKind) -> Any:
    return kind.result(numbers) if kind.batched else numbers.item()
