"""The libraries that a notebook compares, and why any of them was left out."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pandas as pd
import torch

from kernelproof.lab import Run, display, provenance, style
from kernelproof.studies.flash_kmeans import libraries, workloads
from kernelproof.studies.flash_kmeans.faiss_calls import Faiss
from kernelproof.studies.flash_kmeans.libraries import Library

T = TypeVar("T")

DESIGN = f"{style.DESIGN} (flash-kmeans)"
CUTE = f"{style.FLASHLIB} (CuTe)"
MATERIALISED_ONCE = f"{style.MATERIALISED}, fewest passes"
THE_DATA = "the data"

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


class Lineup:
    def __init__(self, run: Run, names: Iterable[str]) -> None:
        self.run = run
        self.libraries: dict[str, Library] = {}
        self.faiss: dict[str, Faiss] = {}
        self._reasons: dict[tuple[str, str], str] = {}  # by name and case; no case stands for all
        if run.on_gpu:
            torch.cuda.set_device(run.device)  # the peers launch on the current GPU
        for name in names:
            if not run.on_gpu and name not in _RUN_ON_A_CPU:
                self._reasons[name, ""] = "needs a GPU"
            elif library := self.attempt(name, "", self._load, name):
                self.libraries[name] = library

    def __repr__(self) -> str:
        absent = [f"Left out: {name} {reason}." for (name, case), reason in self._reasons.items() if not case]
        return "\n".join([f"Taking part: {'; '.join(self.libraries)}.", *absent])

    def choose(self, *, cpu: T, quick: T, full: T) -> T:
        """A workload for a machine without a GPU, and for each profile with one."""
        return self.run.pick(quick=quick, full=full) if self.run.on_gpu else cpu

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.libraries]

    def attempt(self, name: str, case: object, action: Callable[..., T], *arguments: Any) -> T | None:
        """`action(*arguments)`, or None with the reason kept. Our own code is excused only for a lack of memory."""
        self._reasons.pop((name, str(case)), None)
        try:
            return action(*arguments)
        except (torch.OutOfMemoryError, MemoryError):
            reason = "ran out of memory"
        except Exception as error:  # a peer's compiler or bindings can raise anything
            if name == THE_DATA or name.startswith(style.OURS):
                raise
            reason = describe(error)
        self.leave_out(name, case, reason)
        self.release()
        return None

    def leave_out(self, name: str, case: object, reason: str) -> None:
        self._reasons[name, str(case)] = reason

    def data(self, case: workloads.Case) -> tuple[torch.Tensor, torch.Tensor] | None:
        self.release()
        return self.attempt(THE_DATA, case, workloads.generate, case, self.run.device, self.run.seed)

    def release(self) -> None:
        """Hand torch's cached blocks back, since FAISS and cuML cannot draw on them."""
        if self.run.on_gpu:
            torch.cuda.empty_cache()

    def with_peak(self, call: Callable[[], T]) -> tuple[T, int | None]:
        """The result, and the most GPU memory that the call held at once through torch, its result included."""
        if not self.run.on_gpu:
            return call(), None
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = call()
        torch.cuda.synchronize()
        return result, torch.cuda.max_memory_allocated() - before

    def reason(self, case: object, *names: str) -> str:
        """Why these contenders have no figure for this case."""
        found = [
            f"{name} {reason}" + (f" at {where}" if where else "")
            for (name, where), reason in self._reasons.items()
            if name in (*names, THE_DATA) and where in ("", str(case))
        ]
        return "; ".join(found) or f"this run's profile or parameters leave out {case}"

    def show_left_out(self) -> None:
        """Store and show everything that could not be measured."""
        rows = [(name, case or "all", reason) for (name, case), reason in self._reasons.items()]
        table = self.run.add_table("left_out", pd.DataFrame(rows, columns=["left out", "case", "reason"]))
        if rows:
            display.table(table)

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

    def _require(self, module: str, package: str) -> None:
        if not (peer := self.run.peer(module, package)):
            raise ImportError(f"needs {package}, which {peer.reason.removeprefix(package).strip()}")


def describe(error: Exception) -> str:
    """A reason that follows a contender's name. Results are shared, so it keeps no folder names."""
    message = re.sub(r"(?<![\w.])(/[^\s/]+)+/", "", str(error).strip().partition("\n")[0])[:160]
    if isinstance(error, ImportError) and message.startswith("needs "):
        return message
    return f"failed with {type(error).__name__}" + (f" ({message})" if message else "")


def join(parts: Iterable[pd.DataFrame | None]) -> pd.DataFrame:
    """The rows of all that was measured. With nothing, the columns that a verdict looks for are still there."""
    found = [part for part in parts if part is not None and not part.empty]
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame(columns=["case", "contender", "seconds"])
