"""The libraries that fit data in host memory, each at its best settings. The data is [N, d], and no call changes it."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kernelproof.kmeans import KMeans
from kernelproof.lab import Run, measure, style
from kernelproof.lab.bench.roster import Roster
from kernelproof.lab.bench.tidy import fastest
from kernelproof.studies.flash_kmeans.libraries import Fit, Lloyd
from kernelproof.studies.flash_kmeans.lineup import DESIGN
from kernelproof.studies.flash_kmeans.workloads import KI, MI

TUNING_ROWS = MI
WITHOUT_TRITON = f"{style.FASTKMEANS}, without Triton"
# Its default chunk first. Without Triton it holds a chunk's distances to 10,240 centres, so the chunk stays smaller.
_WITH_TORCH = [{"use_triton": False, "chunk_size_data": rows} for rows in (50 * KI, 256 * KI)]
_WITH_TRITON = [{"use_triton": True, "chunk_size_data": rows} for rows in (50 * KI, 256 * KI, MI)]
_SETTINGS_ON_A_GPU = {style.FASTKMEANS: _WITH_TRITON + _WITH_TORCH, WITHOUT_TRITON: _WITH_TORCH}


class Streamers(Roster):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.libraries: dict[str, Callable[[Tensor, int], Lloyd]] = {style.OURS: self._ours}
        self._settings: dict[tuple[str, int], dict[str, Any]] = {}  # of fastkmeans, by its name and K
        self._trials: dict[tuple[str, int], pd.DataFrame] = {}  # by its settings and K, since the names share some
        peers = [(DESIGN, "flash-kmeans", self._flash_kmeans), (style.FASTKMEANS, "fastkmeans", self._fastkmeans)]
        for name, package, adapter in peers:
            if name == DESIGN and not run.on_gpu:
                self.leave_out(name, "", "needs a GPU")
            elif self.attempt(name, "", self._installed, package):
                self.libraries[name] = adapter
        if run.on_gpu and style.FASTKMEANS in self.libraries:
            self.libraries[WITHOUT_TRITON] = partial(self._fastkmeans, name=WITHOUT_TRITON)

    def __repr__(self) -> str:
        return self.introduce(self.libraries)

    def start(self, x: Tensor, k: int) -> Tensor:
        """fastkmeans takes no start, so the others are given the rows that it draws."""
        return x[_drawn_rows(len(x), k, self.run.seed)].to(self.run.device)

    def tuning(self) -> pd.DataFrame:
        rows = [(*key, str(settings)) for key, settings in self._settings.items()]
        return pd.DataFrame(rows, columns=["contender", "K", "ran with"])

    def _installed(self, package: str) -> bool:
        self._require(package.replace("-", "_"), package)
        return True

    def _ours(self, x: Tensor, k: int) -> Lloyd:
        """A limit of the data's own size leaves no room to hold it, however large the card."""
        model = KMeans(k, self.start(x, k), tol=None, device=self.run.device, memory_limit=x.nbytes)

        def fit(iterations: int) -> Fit:
            model.set_params(max_iter=iterations).fit(x)
            return Fit(model.cluster_centers_[None], model.labels_[None], model.n_iter_, final_labels=True)

        return fit

    def _flash_kmeans(self, x: Tensor, k: int) -> Lloyd:
        large, start = import_module("flash_kmeans.kmeans_large").kmeans_largeN, self.start(x, k)

        def fit(iterations: int) -> Fit:
            torch.cuda.synchronize()  # its streams do not wait for the current one
            labels, centres = large(x, k, iterations, -1.0, init_centroids=start, device=self.run.device)
            return Fit(centres[None], labels[None], iterations)

        return fit

    def _fastkmeans(self, x: Tensor, k: int, name: str = style.FASTKMEANS) -> Lloyd:
        """Its loop without its class, which would find the norms again in every call, and leave them pageable."""
        loop, run = import_module("fastkmeans.kmeans")._kmeans_torch_double_chunked, self.run
        norms = torch.cat([rows.to(run.device).square().sum(1).cpu() for rows in x.split(MI)])
        norms = norms.pin_memory() if run.on_gpu else norms

        def fit(rows: int, settings: dict[str, Any], iterations: int) -> Fit:
            every_row = {"max_points_per_centroid": None, "max_iters": iterations, "tol": -1.0}
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(run.seed)
                centres, labels = loop(x[:rows], norms[:rows], k, run.device, **every_row, **settings)
            return Fit(centres[None], labels[None], iterations)

        if (name, k) not in self._settings:
            options = {str(each): each for each in (_SETTINGS_ON_A_GPU[name] if run.on_gpu else _WITH_TORCH[:1])}
            for case, settings in options.items():
                call = partial(fit, TUNING_ROWS, settings, 1)
                if (case, k) not in self._trials and self.attempt(name, case, call) is not None:
                    self._trials[case, k] = measure({case: call}, device=run.device, samples=1, warmup=0)
            tried = pd.concat([self._trials[case, k] for case in options if (case, k) in self._trials])
            self._settings[name, k] = options[fastest(tried)]
        return partial(fit, len(x), self._settings[name, k])


@cache
def _drawn_rows(n: int, k: int, seed: int) -> Tensor:
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed))[:k].clone()
