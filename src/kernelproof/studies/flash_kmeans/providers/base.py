"""What a k-means provider offers, and ours."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from kernelproof import kmeans
from kernelproof.kmeans import budget
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.source import ArraySource
from kernelproof.lab import Provider, Suite, Unavailable, style
from kernelproof.lab.results import provenance
from kernelproof.studies.flash_kmeans import cold_start


class Fit(NamedTuple):
    centres: Tensor  # [B, K, d]
    labels: Tensor | None  # [B, N]
    iterations: int
    final_labels: bool = False  # otherwise they belong to the centres before the last update
    log: Sequence[dict[str, float]] = ()  # what the library itself recorded after each iteration


Call = Callable[[], Tensor]
Lloyd = Callable[[int], Fit]  # a fit of this many iterations


def _not_offered(*_: object) -> NoReturn:
    raise Unavailable("does not offer this operation")


class KMeansProvider(Provider):
    """A subclass defines the operations that it offers. None changes its inputs.

    Points x are [B, N, d] and centroids c are [B, K, d], on the device. `assign` and `stream` do the work that a
    caller could do once, and return the call that is timed. `update` and `fit` are timed whole.
    """

    assign: Callable[..., Call] = _not_offered  # x, c
    update: Callable[..., Tensor] = _not_offered  # x, labels and c, all from `convert`
    fit: Callable[..., Fit] = _not_offered  # x and the start, both from `convert`, and the iterations
    stream: Callable[..., Lloyd] = _not_offered  # x [N, d] in host memory, a start [K, d], and the seed that drew it
    cold_import: Callable[..., cold_start.Calls] = staticmethod(_not_offered)

    exact = False  # whether a wrong label or mean fails the check, or is only counted
    most_wrong: float | None = 0.25  # the share of labels past which it computes something else, and is not timed
    torch_memory = True  # whether torch's allocator sees all that it takes on the GPU
    own_clock = False  # whether its `Fit.log` times each iteration. That needs `timed_alone`
    close_to_ours = False  # in speed, so that the comparison needs more samples
    takes_batches = True  # of several problems
    autotunes = False
    departures: Sequence[str] = ()  # what holds its assignment back on this card, once it is loaded

    @staticmethod
    def from_functions(  # type: ignore[override]
        name: str,
        *,
        assign: Callable[..., Any] | None = None,
        update: Callable[..., Any] | None = None,
        fit: Callable[..., Any] | None = None,
        stream: Callable[..., Any] | None = None,
    ) -> "KMeansProvider":
        """For `Suite.add`. Points x are [N, d], centroids [K, d] and labels [N], all torch tensors on the device.

        Parameters
        ----------
        assign : function of x and centroids
            Returns the labels.
        update : function of x, labels and centroids
            Returns each cluster's mean.
        fit : function of x, centroids and iterations
            Returns the centroids, and the labels of which they are the means.
        stream : function
            The same as `fit`, with x in host memory.
        """
        from kernelproof.studies.flash_kmeans.providers.yours import Yours

        functions = {"assign": assign, "update": update, "fit": fit, "stream": stream}
        return Yours(name, {operation: function for operation, function in functions.items() if function})

    def convert(self, values: Tensor) -> Any:
        """Points, centroids or labels, in the library's own format."""
        return values

    def lloyd(self, x: Tensor, start: Tensor) -> Lloyd:
        return partial(self.fit, self.convert(x), self.convert(start))

    def assignment_details(self, x: Tensor, c: Tensor) -> dict[str, float]:
        """More columns for the table of checks."""
        return {}

    def stream_settings(self, k: int) -> str | None:
        """What `stream` chose, if it tunes itself."""
        return None


class Ours(KMeansProvider):
    """Its fits are unpruned by default, unlike `KMeans`, so that every iteration is the paper's work."""

    name, cold_import = style.OURS, staticmethod(cold_start.import_ours)

    def __init__(self, exact: bool = True, prune: bool = False, **options: Any) -> None:
        self.name, self.exact = style.OURS if exact else style.OURS_INEXACT, exact
        self.prune = prune
        super().__init__(**options)

    def assign(self, x: Tensor, c: Tensor) -> Call:
        return lambda: kmeans.assign(x, c, exact=self.exact, device=_stay(x))

    def assignment_details(self, x: Tensor, c: Tensor) -> dict[str, float]:
        if not (self.exact and x.is_cuda):
            return {}
        from kernelproof.kmeans.cuda import one_launch
        from kernelproof.kmeans.cuda.assignment import rechecked_share

        if one_launch.choose(Points(x), c):  # those kernels keep no count
            return {}
        return {"rechecked": rechecked_share(Points(x), c)}

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return kmeans.update(x, labels, c, device=_stay(x))

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        model = self._estimator(start.shape[1], start, max_iter=iterations, device=_stay(x)).fit(x)
        return Fit(model.cluster_centers_, model.labels_, int(torch.as_tensor(model.n_iter_).min()), final_labels=True)

    def seeded_fit(self, x: Tensor, k: int, seed: int, init: str, iterations: int) -> kmeans.KMeans:
        """With the defaults that a user gets."""
        return kmeans.KMeans(k, init, max_iter=iterations, random_state=seed, device=x.device, exact=self.exact).fit(x)

    def stream(self, x: Tensor, start: Tensor, seed: int) -> Lloyd:
        """Under a memory limit with room for the centres but not for the data, however large the card."""
        k, d = start.shape
        limit = max(x.nbytes, 2 * budget.CHUNK_CENTRE_COPIES * 8 * (k + 16) * (d + 16))  # padded
        while budget.plan(ArraySource(x), start.device, limit, budget.Work(k)).resident:
            limit -= limit // 16
        model = self._estimator(k, start, device=start.device, memory_limit=limit)

        def fit(iterations: int) -> Fit:
            model.set_params(max_iter=iterations).fit(x)
            return Fit(model.cluster_centers_[None], model.labels_[None], model.n_iter_, final_labels=True)

        return fit

    def _estimator(self, k: int, start: Tensor, **options: Any) -> kmeans.KMeans:
        return kmeans.KMeans(k, start, tol=None, exact=self.exact, prune=self.prune, **options)


def depart_for_card(suite: Suite) -> None:
    """Lists with every verdict and comparison what holds the release or a peer back on this card."""
    notes = (note for provider in suite.providers.values() for note in getattr(provider, "departures", ()))
    suite.run.depart(*dict.fromkeys(notes))


def installed(*packages: str) -> str:
    """Of several packages that give the same module, the one that is here, or else the first."""
    return next(filter(provenance.version, packages), packages[0])


def _stay(x: Tensor) -> str | None:
    """The `device` that keeps the work where x is. On a GPU that is the default, which is what callers use."""
    return None if x.is_cuda else "cpu"
