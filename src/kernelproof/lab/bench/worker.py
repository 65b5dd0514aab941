"""A fresh interpreter that runs functions: for a library that needs its own imports, or to time a cold start."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import cloudpickle

T = TypeVar("T")


@dataclass(frozen=True)
class Process:
    """How a worker differs from this process.

    Parameters
    ----------
    path : list of str or Path
        Folders that it imports from first, such as one that `pip install --target` filled.
    env : dict
        Environment variables to set.

    Examples
    --------
    >>> process = Process(path=["~/fbtriton"], env={"TRITON_CACHE_DIR": "fbtriton-cache"})
    """

    path: Sequence[str | os.PathLike[str]] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.path, str | os.PathLike):
            raise TypeError(f"path: expected a list of folders, got {self.path!r}")

    def environment(self) -> dict[str, str]:
        """It also imports what this process can, so neither this package nor a peer need be installed."""
        folders = [Path(folder).expanduser().absolute() for folder in self.path]
        if missing := [folder for folder in folders if not folder.is_dir()]:  # or another copy would be imported
            raise FileNotFoundError(f"path: there is no folder {missing[0]}")
        return {**os.environ, **self.env, "PYTHONPATH": os.pathsep.join([*map(str, folders), *sys.path])}


class Worker:
    """It imports only what its functions need, and never outlives this process."""

    def __init__(self, process: Process | None = None) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py"))]
        environment, pipe = (process or Process()).environment(), subprocess.PIPE
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        self.close = weakref.finalize(self, _stop, self._child, self._log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def call(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Returns or raises as the function does. To stop waiting, `close` the worker from another thread."""
        request = pickle.dumps(cloudpickle.dumps((function, arguments, keywords)))
        try:
            self._child.stdin.write(request)
            self._child.stdin.flush()
            answer = pickle.load(self._child.stdout)
        except BaseException as error:  # after Ctrl-C too, or the next call would get this one's answer
            last_words = self._last_line()
            self.close()
            if isinstance(error, EOFError | OSError | ValueError | pickle.UnpicklingError):
                raise ChildProcessError(f"its process ended with status {self._child.returncode}{last_words}") from None
            raise
        result, raised = pickle.loads(answer)
        if not raised:
            return result
        try:
            raise result
        finally:
            del result  # or the error and this frame would keep each other, and the callers' tensors, alive

    def join(self) -> None:
        """Lets the interpreter shut down as after a script, and waits for that. `close` kills it instead."""
        self._child.stdin.write(pickle.dumps(pickle.dumps((sys.exit, (), {}))))
        self._child.stdin.flush()
        if status := self._child.wait():
            raise ChildProcessError(f"its process ended with status {status}{self._last_line()}")

    def _last_line(self) -> str:
        with suppress(ValueError, IndexError):  # closed, or empty
            self._log.seek(0)
            return ": " + self._log.read().decode(errors="replace").strip().splitlines()[-1]
        return ""


def _stop(child: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    with suppress(BrokenPipeError), log, child:
        child.kill()
