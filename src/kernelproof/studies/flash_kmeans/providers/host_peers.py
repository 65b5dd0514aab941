"""The peers that keep their points in host memory."""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kernelproof.lab import Unavailable, style
from kernelproof.lab.bench import sizing
from kernelproof.studies.flash_kmeans import cold_start
from kernelproof.studies.flash_kmeans.providers.base import Call, Fit, KMeansProvider, installed

_BLOCK = 2**26  # values that are widened at once


class HostProvider(KMeansProvider):
    """It works on one problem, in fp32 in host memory."""

    timed_alone, torch_memory, takes_batches = True, False, False
    host_copies = 1.25  # of the points, that a fit holds

    def convert(self, values: Tensor) -> Any:
        (problem,) = values
        sizing.require_host(self.host_copies * 4 * problem.numel())
        rows, step = torch.empty(problem.shape, dtype=torch.float32), max(1, _BLOCK // problem.shape[1])
        for target, block in zip(rows.split(step), problem.split(step), strict=True):
            target.copy_(block.float())  # all at once would take twice the points' room on the card
        return rows.numpy()


class ScikitLearn(HostProvider):
    name, requires = style.SCIKIT_LEARN, (("sklearn", "scikit-learn"),)
    host_copies = 3.25  # it centres a copy, and takes its variance

    def load(self, device: torch.device) -> None:
        self._model = import_module("sklearn.cluster").KMeans

    def assign(self, x: Tensor, c: Tensor) -> Call:
        rows, centres = self.convert(x), self.convert(c)
        model = self._model(len(centres), init=centres, n_init=1, max_iter=1).fit(rows)
        model.cluster_centers_ = centres
        return lambda: torch.from_numpy(model.predict(rows))[None]

    def fit(self, rows: Any, start: Any, iterations: int) -> Fit:
        model = self._model(len(start), init=start, n_init=1, max_iter=iterations, tol=0).fit(rows)
        centres, labels = (torch.from_numpy(result)[None] for result in (model.cluster_centers_, model.labels_))
        return Fit(centres, labels, int(model.n_iter_), final_labels=True)


class FaissCpu(HostProvider):
    name, requires, own_clock = style.FAISS_CPU, (("faiss", installed("faiss-cpu", "faiss-gpu")),), True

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

    name, requires, needs_gpu = style.FAISS_GPU, (("faiss", installed("faiss-gpu", "faiss-cpu")),), True

    def load(self, device: torch.device) -> None:
        super().load(device)
        if not hasattr(self._faiss, "StandardGpuResources") or not self._faiss.get_num_gpus():
            raise Unavailable("needs faiss-gpu, and this build of faiss has no GPU support")
        self._resources, self._gpu = self._faiss.StandardGpuResources(), device.index

    def _empty_index(self, d: int) -> Any:
        return self._faiss.index_cpu_to_gpu(self._resources, self._gpu, super()._empty_index(d))
