"""One kernel process for one notebook: start it, import modules ahead in it, and stop it with all its children."""

import asyncio
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from kernelproof.lab.ipykernels import kernel_process

_PRELOAD = """
import importlib, sys
for module in modules:
    importlib.import_module(module)
if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
    raise RuntimeError("an import started CUDA")
"""


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernelspecs, which may be missing or belong to another environment."""

    def __init__(self) -> None:
        super().__init__()
        self.clients: list[Any] = []

    @property
    def kernel_spec(self) -> KernelSpec:
        options = ["-f", "{connection_file}", "--HistoryManager.hist_file=:memory:"]
        return KernelSpec(argv=[sys.executable, "-P", kernel_process.__file__, *options])

    def client(self, **options: Any) -> Any:
        """papermill leaves its client open when it is given the kernel."""
        self.clients.append(super().client(**options))
        return self.clients[-1]

    async def release(self) -> None:
        """After Ctrl-C, papermill's tasks are still waiting for the cell, and would print errors when Python exits."""
        waiting = [task for task in asyncio.all_tasks() if "NotebookClient." in repr(task.get_coro())]
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for client in self.clients:
            client.stop_channels()
        await self.cleanup_resources()


class Kernel:
    """Starts at once, in the caller's working directory, so relative paths in parameters mean what the caller meant."""

    def __init__(self, root: Path, modules: Sequence[str] = ()) -> None:
        self.manager = _ThisPython()
        self._output = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        # A parent of 1 turns off ipykernel's own watch, which would leave the kernel's children behind.
        environment = os.environ | {"KERNELPROOF_ROOT": str(root), "JPY_PARENT_PID": "1"}
        streams = {"stdin": subprocess.PIPE, "stdout": self._output, "stderr": self._output}
        run_sync(self.manager.start_kernel)(env=environment, independent=True, **streams)
        self._process: subprocess.Popen[bytes] = self.manager.provisioner.process  # type: ignore[union-attr]
        self._client = self.manager.blocking_client()
        self._client.start_channels(iopub=False, stdin=False, hb=False)
        self._client.execute(f"exec({_PRELOAD!r}, {{'modules': {list(modules)!r}}})", silent=True, allow_stdin=False)
        self._stopped = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_idle(self, deadline: float) -> bool:
        """Whether the modules were imported by that `time.monotonic()`."""
        while self.alive:
            with suppress(queue.Empty):
                return bool(self._client.get_shell_msg(timeout=0.2)["content"]["status"] == "ok")
            if time.monotonic() > deadline:
                break
        return False

    def finish(self, log: TextIO) -> None:
        """Let a running cell and the exit handlers clean up, then `kill`. What the process printed goes to `log`."""
        try:
            children = self._children()
            self._signal_group(signal.SIGINT)  # an idle kernel ignores it
            self._client.shutdown()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(kernel_process.GRACE_SECONDS)
            _kill(children)
            self._output.seek(0)
            shutil.copyfileobj(self._output, log)
        finally:
            self.kill()

    def kill(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        children = self._children()  # some may have left the group
        self._signal_group(getattr(signal, "SIGKILL", signal.SIGTERM))
        _kill(children)
        self._process.kill()
        self._process.communicate()
        self._client.stop_channels()
        run_sync(self.manager.release)()
        self._output.close()

    def _children(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).children(recursive=True) if self.alive else []
        return []

    def _signal_group(self, number: int) -> None:
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies
                os.killpg(self._process.pid, number)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
