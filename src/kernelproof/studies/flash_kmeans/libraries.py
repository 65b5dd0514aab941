"""The same three operations for each k-means library, at its best settings.

Each takes x [B, N, d] and centroids [B, K, d] on the device, does whatever preparation a caller could do once, and
returns the call that is timed. No call changes its inputs.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from kernelproof import kmeans

Call = Callable[[], Tensor]


class Fit(NamedTuple):
    centres: Tensor  # [B, K, d]
    labels: Tensor | None  # [B, N]
    iterations: int
    final_labels: bool = False  # otherwise they belong to the centres before the last update
    log: Sequence[dict[str, float]] = ()  # what the library itself recorded after each iteration


Lloyd = Callable[[int], Fit]


def _not_offered(*_: Tensor) -> NoReturn:
    raise NotImplementedError("the library does not offer this operation")


class Library(NamedTuple):
    assign: Callable[[Tensor, Tensor], Call] = _not_offered
    update: Callable[[Tensor, Tensor, Tensor], Call] = _not_offered  # x, labels, centroids
    lloyd: Callable[[Tensor, Tensor], Lloyd] = _not_offered
    torch_memory: bool = True  # whether torch's allocator sees all that it takes on the GPU


def ours(exact: bool = True) -> Library:
    def lloyd(x: Tensor, start: Tensor) -> Lloyd:
        def fit(iterations: int) -> Fit:
            model = kmeans.KMeans(start.shape[1], start, max_iter=iterations, tol=None, device=_stay(x), exact=exact)
            model.fit(x)
            done = int(torch.as_tensor(model.n_iter_).min())
            return Fit(model.cluster_centers_, model.labels_, done, final_labels=True)

        return fit

    return Library(
        lambda x, c: lambda: kmeans.assign(x, c, exact=exact, device=_stay(x)),
        lambda x, labels, c: lambda: kmeans.update(x, labels, c, device=_stay(x)),
        lloyd,
    )


def materialised() -> Library:
    """The paper's baseline: the textbook formula in torch, in the data's dtype, with a pass over N×K for each step."""

    def assign(x: Tensor, c: Tensor) -> Call:
        x_norms, c_norms = x.square().sum(2, keepdim=True), c.square().sum(2).unsqueeze(1)
        return lambda: torch.argmin((x_norms + c_norms - 2 * torch.bmm(x, c.mT)).clamp_(min=0), dim=2)

    return Library(assign)


def materialised_once() -> Library:
    """A tighter baseline, which writes the matrix once and reads it once.

    |x|² changes no argmin, and |c|² joins the product as one more dimension, padded to eight for the tensor cores.
    """

    def assign(x: Tensor, c: Tensor) -> Call:
        padding = (0, -(x.shape[2] + 1) % 8)
        rows = pad(pad(x, (0, 1), value=1), padding)
        columns = pad(torch.cat([-2 * c, c.square().sum(2, keepdim=True)], 2), padding).mT
        return lambda: torch.bmm(rows, columns).argmin(2)

    return Library(assign)


def flash_kmeans(config: dict[str, int] | None = None) -> Library:
    """The authors' release, through its Triton modules: its top level falls back to torch without a word.

    `config` replaces the heuristic's tile sizes in the assignment.
    """
    assignment, updates, loop = (
        import_module(f"flash_kmeans.{name}")
        for name in ("assign_euclid_triton", "centroid_update_triton", "kmeans_triton_impl")
    )

    def assign(x: Tensor, c: Tensor) -> Call:
        x_norms, c_norms = x.square().sum(2), c.float().square().sum(2)  # in the dtypes that its own loop uses
        return lambda: assignment.euclid_assign_triton(x, c, x_norms, c_sq=c_norms, config=config)

    def lloyd(x: Tensor, start: Tensor) -> Lloyd:
        def fit(iterations: int) -> Fit:
            labels, centres, done = loop.batch_kmeans_Euclid(x, start.shape[1], iterations, -1.0, start)
            return Fit(centres, labels, done)

        return fit

    return Library(assign, lambda *data: lambda: updates.triton_centroid_update_sorted_euclid(*data), lloyd)


def atomic_scatter() -> Library:
    """The paper's baseline for the update, from the authors' release."""
    updates = import_module("flash_kmeans.centroid_update_triton")
    return Library(update=lambda *data: lambda: updates.triton_centroid_update_euclid(*data))


def flashlib() -> Library:
    """Its Triton kernels, and for a fit, whichever back end it chooses by default."""
    peer = import_module("flashlib.primitives.kmeans")

    def assign(x: Tensor, c: Tensor) -> Call:
        c_norms = c.float().square().sum(2)
        return lambda: peer.euclid_assign_triton(x, c, c_sq=c_norms)

    def update(x: Tensor, labels: Tensor, c: Tensor) -> Call:
        return lambda: peer.triton_lloyd_centroid_step_euclid(x, labels, c)[0]

    def lloyd(x: Tensor, start: Tensor) -> Lloyd:
        def fit(iterations: int) -> Fit:
            # It writes into the start. With tol=0 it never waits for the GPU.
            options = {"max_iters": iterations, "tol": 0.0, "init_centroids": start.clone()}
            labels, centres, done = peer.flash_kmeans(x, start.shape[1], **options)
            return Fit(centres, labels, done)

        return fit

    return Library(assign, update, lloyd)


def flashlib_cute() -> Library:
    """flashlib's Hopper kernel, autotuned. Outside its range it runs the Triton one, so callers keep to that range."""
    if not import_module("flashlib._optional").has_cutedsl_sm90():
        raise ImportError("needs a Hopper card and `pip install 'flashlib[cutedsl]'`")
    peer = import_module("flashlib.primitives.kmeans")

    def assign(x: Tensor, c: Tensor) -> Call:
        c_norms = c.float().square().sum(2)
        return lambda: peer.cutedsl_assign_euclid(x, c, c_sq=c_norms)

    return Library(assign)


def fast_pytorch_kmeans() -> Library:
    model = import_module("fast_pytorch_kmeans").KMeans

    def lloyd(x: Tensor, start: Tensor) -> Lloyd:
        def fit(iterations: int) -> Fit:
            fitted = model(start.shape[1], max_iter=iterations, tol=-1.0)
            labels = fitted.fit_predict(x[0], start[0])
            return Fit(fitted.centroids[None], labels[None], iterations)

        return fit

    return Library(lambda x, c: lambda: model(c.shape[1]).max_sim(x[0], c[0])[1][None], lloyd=lloyd)


def scikit_learn() -> Library:
    model = import_module("sklearn.cluster").KMeans

    def assign(x: Tensor, c: Tensor) -> Call:
        rows, centres = on_host(x), on_host(c)
        fitted = model(len(centres), init=centres, n_init=1, max_iter=1).fit(rows)
        fitted.cluster_centers_ = centres
        return lambda: torch.from_numpy(fitted.predict(rows))[None]

    def lloyd(x: Tensor, start: Tensor) -> Lloyd:
        rows, centres = on_host(x), on_host(start)
        return lambda iterations: _fit_of(model(len(centres), init=centres, n_init=1, max_iter=iterations, tol=0), rows)

    return Library(assign, lloyd=lloyd, torch_memory=False)


def cuml() -> Library:
    """In fp32, the narrowest type that it takes, with the data already on the GPU."""
    model, cupy = import_module("cuml.cluster").KMeans, import_module("cupy")

    def lloyd(x: Tensor, start: Tensor) -> Lloyd:
        rows, centres = (cupy.from_dlpack(values[0].float()) for values in (x, start))
        options = {"n_clusters": len(centres), "n_init": 1, "tol": 1e-30, "output_type": "cupy"}  # it refuses tol=0
        return lambda iterations: _fit_of(model(init=centres.copy(), max_iter=iterations, **options), rows)

    return Library(lloyd=lloyd, torch_memory=False)


def on_host(values: Tensor) -> NDArray[np.float32]:
    """The one problem of a batch of one, as the libraries that work in host memory take it."""
    (problem,) = values
    return problem.float().cpu().numpy()


def _stay(x: Tensor) -> str | None:
    """The `device` that keeps the work where x is. On a GPU that is the default, which is what callers use."""
    return None if x.is_cuda else "cpu"


def _fit_of(model: Any, rows: Any) -> Fit:
    model.fit(rows)
    centres, labels = (torch.from_dlpack(result)[None] for result in (model.cluster_centers_, model.labels_))
    return Fit(centres, labels, int(model.n_iter_), final_labels=True)
