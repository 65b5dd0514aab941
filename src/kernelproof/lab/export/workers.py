"""Independent jobs on all cores. matplotlib draws on one, and is not safe in threads."""

import errno
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from kernelproof.lab.bench.host import usable_cores

T = TypeVar("T")

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # which would fail every other job too
_inherited: Sequence[Callable[[], Any]] = ()  # in a worker


@dataclass(frozen=True)
class Failure:
    cause: str


def spread(jobs: Sequence[Callable[[], T]]) -> Iterator[T | Failure]:
    """Each job's value, in order. Workers are forked, since a fresh one would spend longer importing than drawing."""
    count = min(len(jobs), usable_cores()) if sys.platform == "linux" else 1
    if count < 2:
        yield from map(_attempt, jobs)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (jobs,))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is multi-threaded")  # the libraries' pools, which are idle
            futures = [pool.submit(_work, index) for index in range(len(jobs))]
        for future in futures:
            try:
                yield future.result()
            except BrokenExecutor:
                yield Failure("a worker process was killed")
    finally:
        pool.shutdown(cancel_futures=True)


def _start(jobs: Sequence[Callable[[], Any]]) -> None:
    global _inherited
    _inherited = jobs
    gc.freeze()  # or each collection would walk, and so copy, all that was imported
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C it finishes its job, and is given no other
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """Or the workers of a killed command would wait for ever, with its lock on the label."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(index: int) -> Any:
    return _attempt(_inherited[index])


def _attempt(job: Callable[[], T]) -> T | Failure:
    try:
        return job()
    except KeyError as error:
        return Failure(f"{error} is missing")
    except Exception as error:  # stored results may be from any version, or edited
        if isinstance(error, OSError) and error.errno in _DISK_FULL:
            raise
        return Failure(str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}")
