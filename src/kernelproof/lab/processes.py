"""Fresh interpreters: for measurements that a warm process would spoil, and to fill caches on many cores."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

_FEWEST_WORTH_STARTING = 4
_BYTES_A_PROCESS = 3 << 30
_CALL = "import pickle, sys; pickle.load(sys.stdin.buffer)()"


def child_environment() -> dict[str, str]:
    """A child imports what this process can: neither this package nor a peer need be installed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def outputs_in_turn(commands: Sequence[Sequence[str]]) -> list[str]:
    """Each program gets ready, prints a line and waits for one. They get ready together, and then go on one by one."""
    outputs, pipe = [], subprocess.PIPE
    with ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=child_environment(), text=True))
            for command in commands
        ]
        for child in children:
            assert child.stdout is not None
            child.stdout.readline()
        for child in children:
            outputs.append(child.communicate("\n")[0])
            if child.returncode:
                raise subprocess.CalledProcessError(child.returncode, child.args)
    return outputs


def fill_caches(calls: Sequence[Callable[[], object]]) -> None:
    """Makes each call in a process of its own, for what it leaves on disk, unless the machine is too small to gain.

    A failure is ignored: the caller goes on to do the same work, and meets the error where it can be explained.
    """
    workers = min(usable_cores(), psutil.virtual_memory().available // _BYTES_A_PROCESS)
    if workers < _FEWEST_WORTH_STARTING:
        return

    def make(call: Callable[[], object]) -> None:
        command = [sys.executable, "-c", _CALL]
        subprocess.run(command, input=pickle.dumps(call), env=child_environment(), capture_output=True)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(make, calls))
