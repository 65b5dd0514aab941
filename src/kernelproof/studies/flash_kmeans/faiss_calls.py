"""FAISS, on the CPU or on one GPU. Either way it trains on fp32 in host memory and updates the centres on the CPU."""

import math
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kernelproof.studies.flash_kmeans.libraries import Call, Fit, Library, Lloyd, on_host


def iteration_times(fit: Fit) -> pd.DataFrame:
    """`seconds` and `search_seconds` from FAISS's own clock, for each iteration after the first."""
    steps = pd.DataFrame(fit.log)[["time", "time_search"]].diff().iloc[1:].reset_index(drop=True)
    return steps.set_axis(["seconds", "search_seconds"], axis=1)


class Faiss:
    def __init__(self, device: torch.device) -> None:
        self._faiss: Any = import_module("faiss")
        self._device = device
        if device.type == "cuda":
            if not hasattr(self._faiss, "StandardGpuResources") or not self._faiss.get_num_gpus():
                raise ImportError("needs faiss-gpu, and this build of faiss has no GPU support")
            self._resources = self._faiss.StandardGpuResources()

    def library(self) -> Library:
        return Library(self._assign, lloyd=self._lloyd, torch_memory=False)

    def resident_search(self, x: Tensor, c: Tensor) -> Call:
        """Its search with the points and the results already on its device, so that nothing is transferred."""
        index, rows = self._index_of(c), x[0].float()
        distances, labels = rows.new_empty(len(rows)), rows.new_empty((1, len(rows)), dtype=torch.long)
        floats, integers = self._faiss.cast_integer_to_float_ptr, self._faiss.cast_integer_to_idx_t_ptr
        self._wait()

        def search() -> Tensor:
            queries, nearest = floats(rows.data_ptr()), floats(distances.data_ptr())
            index.search_c(len(rows), queries, 1, nearest, integers(labels.data_ptr()))
            self._wait()
            return labels

        return search

    def _assign(self, x: Tensor, c: Tensor) -> Call:
        index, rows = self._index_of(c), on_host(x)
        return lambda: torch.from_numpy(index.search(rows, 1)[1].T)

    def _lloyd(self, x: Tensor, start: Tensor) -> Lloyd:
        rows = on_host(x)

        def fit(iterations: int) -> Fit:
            model = self._train(rows, start, iterations)
            return Fit(torch.from_numpy(model.centroids)[None], None, len(model.obj), log=model.iteration_stats)

        return fit

    def _train(self, rows: NDArray[np.float32], start: Tensor, iterations: int) -> Any:
        _, k, d = start.shape
        every_point = math.ceil(len(rows) / k)  # by default it trains on a sample of 256 points a centroid
        model = self._faiss.Kmeans(
            d, k, niter=iterations, max_points_per_centroid=every_point, min_points_per_centroid=1
        )
        for name, value in {"early_stop_threshold": -1.0, "check_input_data_for_NaNs": False}.items():
            if hasattr(model.cp, name):  # older releases lack them
                setattr(model.cp, name, value)
        model.index = self._empty_index(d)
        model.train(rows, init_centroids=on_host(start))
        return model

    def _index_of(self, c: Tensor) -> Any:
        index = self._empty_index(c.shape[2])
        index.add(on_host(c))
        return index

    def _empty_index(self, d: int) -> Any:
        index = self._faiss.IndexFlatL2(d)
        if self._device.type == "cuda":
            return self._faiss.index_cpu_to_gpu(self._resources, self._device.index, index)
        return index

    def _wait(self) -> None:
        """FAISS has a CUDA stream of its own."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
