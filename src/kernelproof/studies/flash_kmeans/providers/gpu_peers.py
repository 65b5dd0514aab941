"""The peers that do the whole iteration on the GPU."""

from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kernelproof.gpu import card
from kernelproof.lab import Unavailable, measure, style
from kernelproof.lab.bench.suite import describe
from kernelproof.lab.validation import DTYPES
from kernelproof.studies.flash_kmeans import cards, cold_start
from kernelproof.studies.flash_kmeans.providers.base import Call, Fit, KMeansProvider, Lloyd, installed
from kernelproof.studies.flash_kmeans.workloads import KI, MI, Case, Shape


class Flashlib(KMeansProvider):
    """Its Triton kernels, and for a fit, whichever back end it chooses by default."""

    name, requires, needs_gpu, close_to_ours = style.FLASHLIB, ("flashlib",), True, True
    backend: str | None = None

    def load(self, device: torch.device) -> None:
        self._peer = import_module("flashlib.primitives.kmeans")
        cards.hold_to_card(assignment := import_module("flashlib.primitives.kmeans.triton.assign"), device)
        self.departures = cards.departures(style.FLASHLIB, assignment, device)
        if (found := card.card_of(device)).emulated and found.architecture != 90:
            self.backend = "triton"  # it sees the real card, and would choose that one's CuTe kernel

    def assign(self, x: Tensor, c: Tensor) -> Call:
        c_norms = c.float().square().sum(2)
        return lambda: self._peer.euclid_assign_triton(x, c, c_sq=c_norms)

    def update(self, x: Tensor, labels: Tensor, c: Tensor) -> Tensor:
        return self._peer.triton_lloyd_centroid_step_euclid(x, labels, c)[0]

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        # It writes into the start. With tol=0 it never waits for the GPU.
        options = {"max_iters": iterations, "tol": 0.0, "init_centroids": start.clone()}
        labels, centres, done = self._peer.flash_kmeans(x, start.shape[1], backend=self.backend, **options)
        return Fit(centres, labels, done)


class FlashlibTriton(Flashlib):
    """flashlib held to Triton, for a fit that is also timed on CuTe, which may be its default."""

    name, backend = f"{style.FLASHLIB} (Triton)", "triton"


class FlashlibCute(Flashlib):
    """flashlib forced onto its Hopper kernel.

    Its autotuner compiles twelve kernels for each shape. Given `tuned`, other shapes get its heuristic's tile.
    It passes over the workloads that it cannot take, and says why only for the `judged` one.
    """

    name, backend = f"{style.FLASHLIB} (CuTe)", "cutedsl"
    torch_memory = False  # its output is made beforehand

    def __init__(self, tuned: Collection[Shape] | None = None, judged: Case | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._tuned, self._judged = tuned, judged

    def load(self, device: torch.device) -> None:
        if (architecture := card.card_of(device).architecture) != 90:
            raise Unavailable(f"needs a Hopper card, sm_90, not sm_{architecture}")
        if not import_module("flashlib._optional").has_cutedsl_sm90():
            raise Unavailable("needs a Hopper card and `pip install 'flashlib[cutedsl]'`")
        self._peer = import_module("flashlib.primitives.kmeans")
        self._cute = import_module("flashlib.primitives.kmeans.cutedsl.assign")

    def supports(self, workload: Case) -> bool:
        return workload == self._judged or self._takes(DTYPES[workload.dtype], workload.shape.batch, workload.shape.d)

    @staticmethod
    def _takes(dtype: torch.dtype, batch: int, d: int) -> bool:
        """Outside this range it would run the Triton kernel."""
        return dtype == torch.float16 and batch == 1 and d % 16 == 0 and 16 < d <= 512

    def assign(self, x: Tensor, c: Tensor) -> Call:
        self._compile(x, c)
        labels, c_norms = x.new_empty(x.shape[:2], dtype=torch.int32), c.float().square().sum(2)
        return lambda: self._cute.cutedsl_assign_euclid(x, c, out=labels, c_sq=c_norms)

    def lloyd(self, x: Tensor, start: Tensor) -> Lloyd:
        self._compile(x, start)
        return super().lloyd(x, start)

    def fit(self, x: Tensor, start: Tensor, iterations: int) -> Fit:
        try:
            return super().fit(x, start, iterations)
        finally:
            self._cute._dlpack_cache.clear()  # it keeps every tensor alive, so each fit would pay for new memory

    def _compile(self, x: Tensor, c: Tensor) -> None:
        """After any error it runs its Triton kernel without a word, which must not be timed under this name."""
        (batch, n, d), k = x.shape, c.shape[1]
        if not self._takes(x.dtype, batch, d):
            raise Unavailable("is run only on fp16, with d a multiple of 16 from 32 to 512")
        if self._tuned is not None and Shape(n, k, d) not in self._tuned:
            tile = self._cute._pick_tile(n, k, d, x.dtype, x.device)
            self._cute._autotune_cache.setdefault((n, d, k, x.dtype, c.dtype), (*tile, False))
        with patch.object(self._cute, "euclid_assign_triton", side_effect=Unavailable("fell back to Triton")):
            self._cute.cutedsl_assign_euclid(x, c)
        self._cute._dlpack_cache.clear()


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


class CuVS(KMeansProvider):
    """cuML's `KMeans` calls this. It works in fp32, the narrowest type that it takes, on data that is on the GPU."""

    name, requires = f"{style.CUML} (cuVS)", (("cuvs", installed("cuvs-cu13", "cuvs-cu12", "cuvs")),)
    needs_gpu, timed_alone, torch_memory, takes_batches = True, True, False, False

    def load(self, device: torch.device) -> None:
        memory = import_module("rmm.mr")  # without a pool, every iteration waits for cudaMalloc and cudaFree
        if not isinstance(memory.get_current_device_resource(), memory.CudaAsyncMemoryResource):
            memory.set_current_device_resource(memory.CudaAsyncMemoryResource())
        self._peer, self._resources = import_module("cuvs.cluster.kmeans"), import_module("cuvs.common").Resources()

    def convert(self, values: Tensor) -> Tensor:
        (problem,) = values
        return problem.float()

    def assign(self, x: Tensor, c: Tensor) -> Call:
        rows, centres = self.convert(x), self.convert(c)
        parameters, labels = self._peer.KMeansParams(n_clusters=len(centres)), x.new_empty(len(rows), dtype=torch.int32)

        def predict() -> Tensor:
            cold_start.synchronize(rows.device)
            self._peer.predict(parameters, rows, centres, labels=labels, resources=self._resources)
            self._resources.sync()
            return labels[None]

        return predict

    def fit(self, rows: Tensor, start: Tensor, iterations: int) -> Fit:
        options = {"n_clusters": len(start), "init_method": "Array", "n_init": 1, "tol": 1e-30}  # it refuses tol=0
        parameters, centres = self._peer.KMeansParams(max_iter=iterations, **options), start.clone()
        cold_start.synchronize(rows.device)  # it has a CUDA stream of its own
        *_, done = self._peer.fit(parameters, rows, centres, resources=self._resources)
        self._resources.sync()
        return Fit(centres[None], None, done)


def fills_fastkmeans_tiles(k: int, d: int) -> bool:
    """Its Triton kernel masks neither. It can give a label beyond K, whose failed assertion ends the CUDA context."""
    return k % (128 if d <= 384 else 64) == 0 and d % (32 if 32 < d <= 384 else 16) == 0


class FastKMeans(KMeansProvider):
    """fastkmeans, with the quickest of several settings for each K."""

    name, requires = style.FASTKMEANS, ("fastkmeans",)
    most_wrong = None  # it is the paper's baseline, whatever it computes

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
                centres, _ = loop(x[:rows], norms[:rows], k, device, x.dtype, **every_row, **settings)
            return Fit(centres[None], None, iterations)  # its class drops these labels, which can be stale

        if k not in self._chosen:
            self._chosen[k] = self._tune(partial(fit, MI, iterations=1), device, fills_fastkmeans_tiles(*start.shape))
        return partial(fit, len(x), self._chosen[k][0])

    def stream_settings(self, k: int) -> str:
        settings, failures = self._chosen[k]
        return "; ".join([str(settings), *failures])

    def _tune(
        self, fit: Callable[..., Fit], device: torch.device, whole_tiles: bool = True
    ) -> tuple[dict[str, Any], list[str]]:
        timed, failures = [], ["its Triton kernel needs K and d in whole tiles"] * (not whole_tiles)
        for settings in (
            self._with_triton * whole_tiles + self._with_torch if device.type == "cuda" else self._with_torch[:1]
        ):
            try:
                samples = measure({self.name: partial(fit, settings)}, device=device, samples=1, warmup=1)
                timed.append((samples["seconds"].item(), settings))
            except Exception as error:  # a setting may not compile, or not fit the card
                failures.append(f"{settings} {describe(error)}")
        if not timed:
            raise Unavailable(f"ran with none of its settings: {failures[-1]}")
        return min(timed, key=lambda trial: trial[0])[1], failures


class FastKMeansWhole(KMeansProvider):
    """fastkmeans' class, as the authors' out-of-core script calls it: `train`, then `predict` for the labels."""

    name, requires, most_wrong = f"{style.FASTKMEANS}, as the authors call it", ("fastkmeans",), None

    def stream(self, x: Tensor, start: Tensor, seed: int) -> Lloyd:
        if x.dtype == torch.bfloat16:
            raise Unavailable("takes NumPy arrays, which have no bf16")
        options = {"tol": -1.0, "seed": seed, "max_points_per_centroid": None, "chunk_size_data": 128 * KI}
        options |= {} if fills_fastkmeans_tiles(*start.shape) else {"use_triton": False}
        make = partial(import_module("fastkmeans").FastKMeans, x.shape[1], len(start), device=start.device, **options)

        def fit(iterations: int) -> Fit:
            model = make(niter=iterations)
            with torch.random.fork_rng(devices=[]):
                model.train(x.numpy())
            centres, labels = map(torch.from_numpy, (model.centroids, model.predict(x.numpy())))
            return Fit(centres[None], labels[None], iterations, final_labels=True)

        return fit
