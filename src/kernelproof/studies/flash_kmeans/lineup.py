"""The libraries that a notebook compares, and why any of them was left out."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from kernelproof.lab import Run, style
from kernelproof.lab.bench.roster import THE_DATA, Roster, describe
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.results import provenance
from kernelproof.studies.flash_kmeans import libraries, workloads
from kernelproof.studies.flash_kmeans.faiss_calls import Faiss
from kernelproof.studies.flash_kmeans.libraries import Library

__all__ = ["CUTE", "DESIGN", "MATERIALISED_ONCE", "THE_DATA", "Lineup", "describe", "join"]

T = TypeVar("T")

DESIGN = f"{style.DESIGN} (flash-kmeans)"
CUTE = f"{style.FLASHLIB} (CuTe)"
MATERIALISED_ONCE = f"{style.MATERIALISED}, fewest passes"

_BUILT_IN: dict[str, Callable[[], Library]] = {
    style.OURS: libraries.ours,
    style.OURS_INEXACT: lambda: libraries.ours(exact=False),
    style.MATERIALISED: libraries.materialised,
    MATERIALISED_ONCE: libraries.materialised_once,
}
_PEERS: dict[str, tuple[str, str, Callable[[], Library]]] = {  # module, package, adapter
    DESIGN: ("flash_kmeans", "flash-kmeans", libraries.flash_kmeans),
    style.ATOMIC: ("flash_kmeans", "flash-kmeans", libraries.atomic_scatter),
    style.FLASHLIB: ("flashlib", "flashlib", libraries.flashlib),
    CUTE: ("flashlib", "flashlib", libraries.flashlib_cute),
    style.FAST_PYTORCH: ("fast_pytorch_kmeans", "fast-pytorch-kmeans", libraries.fast_pytorch_kmeans),
    style.CUML: ("cuml", "cuml", libraries.cuml),
    style.SCIKIT_LEARN: ("sklearn", "scikit-learn", libraries.scikit_learn),
}
_RUN_ON_A_CPU = (*_BUILT_IN, style.SCIKIT_LEARN, style.FAISS_CPU)


class Lineup(Roster):
    def __init__(self, run: Run, names: Iterable[str]) -> None:
        super().__init__(run)
        self.libraries: dict[str, Library] = {}
        self.faiss: dict[str, Faiss] = {}
        for name in names:
            if not run.on_gpu and name not in _RUN_ON_A_CPU:
                self.leave_out(name, "", "needs a GPU")
            elif library := self.attempt(name, "", self._load, name):
                self.libraries[name] = library

    def __repr__(self) -> str:
        return self.introduce(self.libraries)

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.libraries]

    def data(self, case: workloads.Case) -> tuple[torch.Tensor, torch.Tensor] | None:
        self.release()
        return self.attempt(THE_DATA, case, workloads.generate, case, self.run.device, self.run.seed)

    def with_peak(self, call: Callable[[], T]) -> tuple[T, int | None]:
        """The result, and the most GPU memory that the call held at once through torch, its result included."""
        if not self.run.on_gpu:
            return call(), None
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = call()
        torch.cuda.synchronize()
        return result, torch.cuda.max_memory_allocated() - before

    def _load(self, name: str) -> Library:
        if name in _BUILT_IN:
            return _BUILT_IN[name]()
        if name in _PEERS:
            module, package, adapter = _PEERS[name]
            self._require(module, package)
            return adapter()
        self._require("faiss", self._faiss_package(name))
        self.faiss[name] = Faiss(self.run.device if name == style.FAISS_GPU else torch.device("cpu"))
        return self.faiss[name].library()

    def _faiss_package(self, name: str) -> str:
        """Both packages give the same module."""
        installed = [package for package in ("faiss-gpu", "faiss-cpu") if provenance.version(package)]
        return installed[0] if installed else "faiss-gpu" if name == style.FAISS_GPU else "faiss-cpu"
