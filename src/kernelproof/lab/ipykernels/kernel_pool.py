"""Start kernels ahead, a batch at a time, so that their imports overlap each other but never a measurement."""

import re
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from kernelproof.lab.bench.host import host_bytes, usable_cores
from kernelproof.lab.ipykernels.kernel import Kernel
from kernelproof.lab.runner import notebooks

_LARGEST_BATCH = 13
_BYTES_PER_KERNEL = 2**30  # with torch's CUDA build and transformers imported
_SHARE_OF_MEMORY = 0.25  # the rest is for the notebook that runs
_PRELOAD_SECONDS = 180
# For a notebook that names the first: slow imports that it would make anyway, and that do not start CUDA.
_PRELOADS = {
    "kernelproof.lab": ["kernelproof.lab"],
    "studies.gputok": ["transformers.models.auto.tokenization_auto"],
    "studies.flash_kmeans": ["sklearn.cluster"],
    "studies.fbtriton": ["torch._dynamo"],
    "studies.tlx": ["torch._dynamo"],
}
_PREPARES_ITS_IMPORTS = re.compile(r"\benviron\b|\bputenv\b|%(set_)?env\b|\bsys\.path\b|load_dotenv")


class KernelPool:
    """A fresh kernel for each of the notebooks that are going to run, in their order. Make one with `kernels_for`."""

    def __init__(self, root: Path, upcoming: Iterable[Path]) -> None:
        self._root = root
        self._upcoming = list(upcoming)
        self._waiting: list[tuple[Path, Kernel]] = []

    def take(self, notebook: Path) -> Kernel | None:
        """Returns once every started kernel is idle. None if this notebook's failed: it then starts a plain one."""
        if notebook in self._upcoming and not self._waiting:
            self._start_batch()
        for path, kernel in self._waiting:
            if path == notebook:
                self._waiting.remove((path, kernel))
                if kernel.alive:
                    return kernel
                kernel.kill()
                break
        return None

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].kill()

    def _start_batch(self) -> None:
        size = batch_size()
        batch, self._upcoming = self._upcoming[:size], self._upcoming[size:]
        for path in batch:
            with suppress(OSError, ValueError):  # such as too many open files, or a notebook that has since gone
                self._waiting.append((path, Kernel(self._root, preloads(path))))
        deadline = time.monotonic() + _PRELOAD_SECONDS
        for _, kernel in self._waiting:
            if not kernel.wait_until_idle(deadline):
                kernel.kill()


@contextmanager
def kernels_for(root: Path, upcoming: Iterable[Path]) -> Iterator[KernelPool]:
    """No kernel outlives the block. SIGTERM and SIGHUP unwind it as Ctrl-C does, and then take their usual effect."""
    received: list[int] = []

    def unwind(number: int, _: Any) -> None:
        if not received:
            received.append(number)
            raise KeyboardInterrupt

    def pass_on() -> None:
        if received:
            signal.raise_signal(received[0])

    pool = KernelPool(root, upcoming)
    with ExitStack() as stack:
        stack.callback(pass_on)
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                    stack.callback(signal.signal, number, signal.signal(number, unwind))
        stack.callback(pool.close)
        yield pool


def preloads(notebook: Path) -> list[str]:
    """Nothing for a notebook that sets variables or the search path, since an import would have read them already."""
    code = "\n".join(cell.source for cell in notebooks.read(notebook).cells if cell.cell_type == "code")
    if _PREPARES_ITS_IMPORTS.search(code):
        return []
    modules = [module for name, modules in _PRELOADS.items() if name in code for module in modules]
    if modules and "cupy" in sys.modules:  # this process chose a GPU, and so will the notebook
        modules.insert(1, "cupy")
    return modules


def batch_size() -> int:
    return max(1, min(usable_cores(), _LARGEST_BATCH, int(host_bytes() * _SHARE_OF_MEMORY / _BYTES_PER_KERNEL)))
