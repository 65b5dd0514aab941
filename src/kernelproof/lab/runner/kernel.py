"""A fresh Jupyter kernel for each notebook, which is stopped with all its children however the run ends."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from kernelproof.lab.runner import kernel_process


class _KernelManager(AsyncKernelManager):
    """Runs this interpreter. An installed kernelspec may be missing, or belong to another environment."""

    def __init__(self, **launch_options: Any) -> None:
        super().__init__()
        self._launch_options = launch_options
        self._clients: list[Any] = []

    async def start_kernel(self, **_: Any) -> None:  # type: ignore[override]
        """Left for papermill to call: Kaggle's nbclient 0.5 connects only to a kernel that it has started itself."""
        await super().start_kernel(**self._launch_options)

    @property
    def kernel_spec(self) -> KernelSpec:
        options = ["-f", "{connection_file}", "--HistoryManager.hist_file=:memory:"]
        return KernelSpec(argv=[sys.executable, "-P", kernel_process.__file__, *options])

    def client(self, **options: Any) -> Any:
        """papermill leaves its client open when it is given the kernel."""
        self._clients.append(super().client(**options))
        return self._clients[-1]

    async def close(self) -> None:
        """After Ctrl-C, papermill's tasks are still waiting for the cell, and would print errors when Python exits."""
        waiting = [task for task in asyncio.all_tasks() if "NotebookClient." in repr(task.get_coro())]
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for client in self._clients:
            client.stop_channels()
        await self.cleanup_resources()


@contextmanager
def kernel_manager(root: Path, log: TextIO) -> Iterator[AsyncKernelManager]:
    """Its kernel runs in the caller's working directory, which paths in parameters refer to, and writes to `log`."""
    # A parent of 1 turns off ipykernel's own watch, which would leave the kernel's children behind.
    environment = os.environ | {"KERNELPROOF_ROOT": str(root), "JPY_PARENT_PID": "1"}
    manager = _KernelManager(env=environment, independent=True, stdin=subprocess.PIPE, stdout=log, stderr=log)
    try:
        yield manager
    finally:
        if manager.has_kernel:
            _stop(manager)


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then take their usual effect."""
    received: list[int] = []

    def unwind(number: int, _: Any) -> None:
        if not received:
            received.append(number)
            stack.callback(signal.raise_signal, number)
            stack.callback(signal.signal, number, signal.SIG_DFL)
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                    stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def _stop(manager: _KernelManager) -> None:
    """Gives a running cell and the exit handlers a moment to clean up, then kills what is left."""
    process: subprocess.Popen[bytes] = manager.provisioner.process  # type: ignore[union-attr]
    children = _children(process)  # some may have left the process group
    try:
        _signal_group(process, signal.SIGINT)  # an idle kernel ignores it
        run_sync(manager.request_shutdown)()
        with suppress(subprocess.TimeoutExpired):
            process.wait(kernel_process.GRACE_SECONDS)
    finally:
        children += _children(process)
        _signal_group(process, getattr(signal, "SIGKILL", signal.SIGTERM))
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        process.kill()
        process.communicate()
        run_sync(manager.close)()


def _children(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    return []


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies
            os.killpg(process.pid, number)
