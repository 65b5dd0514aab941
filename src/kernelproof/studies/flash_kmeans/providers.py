"""The k-means libraries, each at its best settings."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelproof import kmeans
from kernelproof.kmeans.inputs.points import Points
from kernelproof.lab import Provider, Unavailable, measure, style
from kernelproof.lab.bench.suite import describe
from kernelproof.lab.results import provenance
from kernelproof.studies.flash_kmeans import cold_start
from kernelproof.studies.flash_kmeans.workloads import KI, MI, Case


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
    update: Callable[..., Tensor] = _not_offered  # x, labels, c
    fit: Callable[..., Fit] = _not_offered  # x and the start, both from `convert`, and the iterations
    stream: Callable[..., Lloyd] = _not_offered  # x [N, d] in host memory, a start [K, d], and the seed that drew it
    cold_import: Callable[..., cold_start.Calls] = staticmethod(_not_offered)

    exact = False  # whether a wrong label or mean fails the check, or is only counted
    torch_memory = True  # whether torch's allocator sees all that it takes on the GPU
    own_clock = False  # whether its `Fit.log` times each iteration. That needs `timed_alone`
    close_to_ours = False  # in speed, so that the comparison needs more samples
    autotunes = False

    def convert(self, values: Tensor) -> Any:
        """Points or centroids, in the library's own format."""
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
    name, cold_import = style.OURS, staticmethod(cold_start.import_ours)

    def __init__(self, exact: bool = True, **options: Any) -> None:
        self.name, self.exact = style.OURS if exact else style.OURS_INEXACT, exact
        super().__init__(**options)

    def assign(self, x: Tensor, c: Tensor) -> Call:
        return lambda: kmeans.assign(x, c, exact=self.exact, device=_stay(x))

    def assignment_details(self, x: Tensor, c: Tensor) -> dict[str, float]:
        if not (self.exact and x.is_cuda):
            return {}
        from kernelproof.kmeans.cuda.assignment import rechecked_share

        return {"rechecked": rechecked_share(Points(x), c)}

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return kmeans.update(x, labels, c, device=_stay(x))

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        model = kmeans.KMeans(start.shape[1], start, max_iter=iterations, tol=None, device=_stay(x), exact=self.exact)
        model.fit(x)
        return Fit(model.cluster_centers_, model.labels_, int(torch.as_tensor(model.n_iter_).min()), final_labels=True)

    def seeded_fit(self, x: Tensor, k: int, seed: int, init: str, iterations: int) -> kmeans.KMeans:
        return kmeans.KMeans(k, init, max_iter=iterations, random_state=seed, device=x.device, exact=self.exact).fit(x)

    def stream(self, x: Tensor, start: Tensor, seed: int) -> Lloyd:
        """A limit of the data's own size leaves no room to hold it, however large the card."""
        model = kmeans.KMeans(len(start), start, tol=None, device=start.device, memory_limit=x.nbytes, exact=self.exact)

        def fit(iterations: int) -> Fit:
            model.set_params(max_iter=iterations).fit(x)
            return Fit(model.cluster_centers_[None], model.labels_[None], model.n_iter_, final_labels=True)

        return fit


class Materialised(KMeansProvider):
    """The paper's baseline: the textbook formula in torch, in the data's dtype, with a pass over N×K for each step."""

    name, timed_alone = style.MATERIALISED, True

    def assign(self, x: Tensor, c: Tensor) -> Call:
        x_norms, c_norms = x.square().sum(2, keepdim=True), c.square().sum(2).unsqueeze(1)
        return lambda: torch.argmin((x_norms + c_norms - 2 * torch.bmm(x, c.mT)).clamp_(min=0), dim=2)


class MaterialisedOnce(KMeansProvider):
    """A tighter baseline, which writes the matrix once and reads it once.

    |x|² changes no argmin, and |c|² joins the product as one more dimension, padded to eight for the tensor cores.
    """

    name, timed_alone = f"{style.MATERIALISED}, fewest passes", True

    def assign(self, x: Tensor, c: Tensor) -> Call:
        padding = (0, -(x.shape[2] + 1) % 8)
        rows = pad(pad(x, (0, 1), value=1), padding)
        columns = pad(torch.cat([-2 * c, c.square().sum(2, keepdim=True)], 2), padding).mT
        return lambda: torch.bmm(rows, columns).argmin(2)


class FlashKMeans(KMeansProvider):
    """The authors' release, through its Triton modules: its top level falls back to torch without a word."""

    name, requires, needs_gpu = f"{style.DESIGN} (flash-kmeans)", (("flash_kmeans", "flash-kmeans"),), True
    cold_import = staticmethod(cold_start.import_flash_kmeans)
    config: dict[str, int] | None = None  # in place of the heuristic's tile sizes in the assignment

    def load(self, device: torch.device) -> None:
        self._assign = import_module("flash_kmeans.assign_euclid_triton").euclid_assign_triton
        self._updates = import_module("flash_kmeans.centroid_update_triton")
        self._fit = import_module("flash_kmeans.kmeans_triton_impl").batch_kmeans_Euclid

    def assign(self, x: Tensor, c: Tensor) -> Call:
        x_norms, c_norms = x.square().sum(2), c.float().square().sum(2)  # in the dtypes that its own loop uses
        return lambda: self._assign(x, c, x_norms, c_sq=c_norms, config=self.config)

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return self._updates.triton_centroid_update_sorted_euclid(x, labels, c)

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        if x.shape[2] > 512:  # its update holds 256 whole rows in registers
            raise Unavailable("was not run, as its update takes long to compile at this width")
        labels, centres, done = self._fit(x, start.shape[1], iterations, -1.0, start)
        return Fit(centres, labels, done)

    def stream(self, x: Tensor, start: Tensor, seed: int) -> Lloyd:
        large = import_module("flash_kmeans.kmeans_large").kmeans_largeN

        def fit(iterations: int) -> Fit:
            torch.cuda.synchronize()  # its streams do not wait for the current one
            labels, centres = large(x, len(start), iterations, -1.0, init_centroids=start, device=start.device)
            return Fit(centres[None], labels[None], iterations)

        return fit


class Autotuned(FlashKMeans):
    """The release with its autotuner in place of its heuristic. `most_configs` cuts the search short."""

    name, autotunes = f"{style.DESIGN}, autotuned", True

    def __init__(self, most_configs: int | None = None) -> None:
        super().__init__()
        self.cold_import = partial(cold_start.import_flash_kmeans, autotune=True, most_configs=most_configs)


class AtomicScatter(FlashKMeans):
    """The paper's baseline for the update, from the authors' release."""

    name = style.ATOMIC

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return self._updates.triton_centroid_update_euclid(x, labels, c)


class Flashlib(KMeansProvider):
    """Its Triton kernels, and for a fit, whichever back end it chooses by default."""

    name, requires, needs_gpu, close_to_ours = style.FLASHLIB, ("flashlib",), True, True

    def load(self, device: torch.device) -> None:
        self._peer = import_module("flashlib.primitives.kmeans")

    def assign(self, x: Tensor, c: Tensor) -> Call:
        c_norms = c.float().square().sum(2)
        return lambda: self._peer.euclid_assign_triton(x, c, c_sq=c_norms)

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return self._peer.triton_lloyd_centroid_step_euclid(x, labels, c)[0]

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        # It writes into the start. With tol=0 it never waits for the GPU.
        options = {"max_iters": iterations, "tol": 0.0, "init_centroids": start.clone()}
        labels, centres, done = self._peer.flash_kmeans(x, start.shape[1], **options)
        return Fit(centres, labels, done)


class FlashlibCute(KMeansProvider):
    """flashlib's Hopper kernel, autotuned."""

    name, requires, needs_gpu = f"{style.FLASHLIB} (CuTe)", ("flashlib",), True

    def load(self, device: torch.device) -> None:
        if not import_module("flashlib._optional").has_cutedsl_sm90():
            raise Unavailable("needs a Hopper card and `pip install 'flashlib[cutedsl]'`")
        self._peer = import_module("flashlib.primitives.kmeans")

    def supports(self, workload: Case) -> bool:
        """Outside this range it would run the Triton kernel."""
        return workload.dtype == "fp16" and workload.shape.d % 16 == 0 and 16 < workload.shape.d <= 512

    def assign(self, x: Tensor, c: Tensor) -> Call:
        c_norms = c.float().square().sum(2)
        return lambda: self._peer.cutedsl_assign_euclid(x, c, c_sq=c_norms)


class FastPytorchKMeans(KMeansProvider):
    name, requires = style.FAST_PYTORCH, (("fast_pytorch_kmeans", "fast-pytorch-kmeans"),)
    needs_gpu = timed_alone = True

    def load(self, device: torch.device) -> None:
        self._model = import_module("fast_pytorch_kmeans").KMeans

    def assign(self, x: Tensor, c: Tensor) -> Call:
        return lambda: self._model(c.shape[1]).max_sim(x[0], c[0])[1][None]

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        model = self._model(start.shape[1], max_iter=iterations, tol=-1.0)
        labels = model.fit_predict(x[0], start[0])
        return Fit(model.centroids[None], labels[None], iterations)


class HostProvider(KMeansProvider):
    """It works on one problem, in fp32 in host memory."""

    timed_alone, torch_memory = True, False

    def convert(self, values: Tensor) -> Any:
        (problem,) = values
        return problem.float().cpu().numpy()


class ScikitLearn(HostProvider):
    name, requires = style.SCIKIT_LEARN, (("sklearn", "scikit-learn"),)

    def load(self, device: torch.device) -> None:
        self._model = import_module("sklearn.cluster").KMeans

    def assign(self, x: Tensor, c: Tensor) -> Call:
        rows, centres = self.convert(x), self.convert(c)
        model = self._model(len(centres), init=centres, n_init=1, max_iter=1).fit(rows)
        model.cluster_centers_ = centres
        return lambda: torch.from_numpy(model.predict(rows))[None]

    def fit(self, rows: Any, start: Any, iterations: int) -> Fit:
        return _fit_estimator(self._model(len(start), init=start, n_init=1, max_iter=iterations, tol=0), rows)


class CuML(KMeansProvider):
    """In fp32, the narrowest type that it takes, with the data already on the GPU."""

    name, requires, needs_gpu, timed_alone, torch_memory = style.CUML, ("cuml",), True, True, False

    def load(self, device: torch.device) -> None:
        self._model, self._cupy = import_module("cuml.cluster").KMeans, import_module("cupy")

    def convert(self, values: Tensor) -> Any:
        return self._cupy.from_dlpack(values[0].float())

    def fit(self, rows: Any, start: Any, iterations: int) -> Fit:
        options = {"n_clusters": len(start), "n_init": 1, "tol": 1e-30, "output_type": "cupy"}  # it refuses tol=0
        return _fit_estimator(self._model(init=start.copy(), max_iter=iterations, **options), rows)


def _faiss_package(otherwise: str) -> str:
    """Both packages give the same module."""
    return next(filter(provenance.version, ("faiss-gpu", "faiss-cpu")), otherwise)


class FaissCpu(HostProvider):
    name, requires, own_clock = style.FAISS_CPU, (("faiss", _faiss_package("faiss-cpu")),), True

    def load(self, device: torch.device) -> None:
        self._faiss = import_module("faiss")

    def assign(self, x: Tensor, c: Tensor) -> Call:
        index, rows = self._index_of(c), self.convert(x)
        return lambda: torch.from_numpy(index.search(rows, 1)[1].T)

    def resident_search(self, x: Tensor, c: Tensor) -> Call:
        """Its search with the points and the results already on its device, so that nothing is transferred."""
        index, rows = self._index_of(c), x[0].float()
        distances, labels = rows.new_empty(len(rows)), rows.new_empty((1, len(rows)), dtype=torch.long)
        floats, integers = self._faiss.cast_integer_to_float_ptr, self._faiss.cast_integer_to_idx_t_ptr
        cold_start.synchronize(x.device)  # FAISS has a CUDA stream of its own

        def search() -> Tensor:
            queries, nearest = floats(rows.data_ptr()), floats(distances.data_ptr())
            index.search_c(len(rows), queries, 1, nearest, integers(labels.data_ptr()))
            cold_start.synchronize(x.device)
            return labels

        return search

    def fit(self, rows: Any, start: Any, iterations: int) -> Fit:
        k, d = start.shape
        every_point = math.ceil(len(rows) / k)  # by default it trains on a sample of 256 points per centroid
        options = {"niter": iterations, "max_points_per_centroid": every_point, "min_points_per_centroid": 1}
        model = self._faiss.Kmeans(d, k, **options)
        for name, value in {"early_stop_threshold": -1.0, "check_input_data_for_NaNs": False}.items():
            if hasattr(model.cp, name):  # older releases lack them
                setattr(model.cp, name, value)
        model.index = self._empty_index(d)
        model.train(rows, init_centroids=start)
        return Fit(torch.from_numpy(model.centroids)[None], None, len(model.obj), log=model.iteration_stats)

    def _index_of(self, c: Tensor) -> Any:
        index = self._empty_index(c.shape[2])
        index.add(self.convert(c))
        return index

    def _empty_index(self, d: int) -> Any:
        return self._faiss.IndexFlatL2(d)


class FaissGpu(FaissCpu):
    """Only the search is on the GPU: the points stay in host memory, and the CPU updates the centres."""

    name, requires, needs_gpu = style.FAISS_GPU, (("faiss", _faiss_package("faiss-gpu")),), True

    def load(self, device: torch.device) -> None:
        super().load(device)
        if not hasattr(self._faiss, "StandardGpuResources") or not self._faiss.get_num_gpus():
            raise Unavailable("needs faiss-gpu, and this build of faiss has no GPU support")
        self._resources, self._gpu = self._faiss.StandardGpuResources(), device.index

    def _empty_index(self, d: int) -> Any:
        return self._faiss.index_cpu_to_gpu(self._resources, self._gpu, super()._empty_index(d))


class FastKMeans(KMeansProvider):
    """fastkmeans, with the quickest of several settings for each K."""

    name, requires = style.FASTKMEANS, ("fastkmeans",)

    def __init__(self, triton: bool = True, **options: Any) -> None:
        self.name, self.needs_gpu = self.name if triton else f"{self.name}, without Triton", not triton
        super().__init__(**options)
        # Its default chunk first. Without Triton it holds a chunk's distances to 10,240 centres, so that stays smaller.
        self._with_torch = [{"use_triton": False, "chunk_size_data": rows} for rows in (50 * KI, 256 * KI)]
        self._with_triton = [{"use_triton": True, "chunk_size_data": n} for n in (50 * KI, 256 * KI, MI) if triton]
        self._chosen: dict[int, tuple[dict[str, Any], list[str]]] = {}  # by K: the settings, and those that failed

    def stream(self, x: Tensor, start: Tensor, seed: int) -> Lloyd:
        """Its loop without its class, which would find the norms again in every call, and leave them pageable."""
        loop, k, device = import_module("fastkmeans.kmeans")._kmeans_torch_double_chunked, len(start), start.device
        norms = torch.cat([rows.to(device).square().sum(1).cpu() for rows in x.split(MI)])
        norms = norms.pin_memory() if start.is_cuda else norms

        def fit(rows: int, settings: dict[str, Any], iterations: int) -> Fit:
            every_row = {"max_points_per_centroid": None, "max_iters": iterations, "tol": -1.0}
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)  # it takes no start, and so draws the same one
                centres, labels = loop(x[:rows], norms[:rows], k, device, **every_row, **settings)
            return Fit(centres[None], labels[None], iterations)

        if k not in self._chosen:
            self._chosen[k] = self._tune(partial(fit, MI, iterations=1), device)
        return partial(fit, len(x), self._chosen[k][0])

    def stream_settings(self, k: int) -> str:
        settings, failures = self._chosen[k]
        return "; ".join([str(settings), *failures])

    def _tune(self, fit: Callable[..., Fit], device: torch.device) -> tuple[dict[str, Any], list[str]]:
        timed, failures = [], []
        for settings in self._with_triton + self._with_torch if device.type == "cuda" else self._with_torch[:1]:
            try:
                samples = measure({self.name: partial(fit, settings)}, device=device, samples=1, warmup=1)
                timed.append((samples["seconds"].item(), settings))
            except Exception as error:  # a setting may not compile, or not fit the card
                failures.append(f"{settings} {describe(error)}")
        if not timed:
            raise Unavailable(f"ran with none of its settings: {failures[0]}")
        return min(timed, key=lambda trial: trial[0])[1], failures


def _stay(x: Tensor) -> str | None:
    """The `device` that keeps the work where x is. On a GPU that is the default, which is what callers use."""
    return None if x.is_cuda else "cpu"


def _fit_estimator(model: Any, rows: Any) -> Fit:
    model.fit(rows)
    centres, labels = (torch.from_dlpack(result)[None] for result in (model.cluster_centers_, model.labels_))
    return Fit(centres, labels, int(model.n_iter_), final_labels=True)
