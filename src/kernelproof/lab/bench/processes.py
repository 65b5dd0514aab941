"""Fresh interpreters: for measurements that a warm process would spoil, and for untimed work on many cores."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any


def child_environment() -> dict[str, str]:
    """A child imports what this process can: neither this package nor a peer need be installed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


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


@contextmanager
def run_in_subprocess(call: Callable[[], object], *, background: bool = False) -> Iterator[Callable[..., Any]]:
    """Starts `call` in a process that does not outlive the block, or this one. A `background` call yields its core.

    Gives a function that waits for the result, for at most its `seconds`. That is None if the call raised or is late.
    """
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "call"), Path(folder, "result")
        request.write_bytes(pickle.dumps(call))
        script = Path(__file__).with_name("called_process.py")
        command = [sys.executable, "-P", str(script), str(request), str(answer), str(10 * background)]
        environment = child_environment() | {"OMP_WAIT_POLICY": "passive"}  # a spinning thread starves its neighbours
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=environment) as child:

            def result(seconds: float | None = None) -> Any:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(seconds)
                return pickle.loads(answer.read_bytes()) if child.returncode == 0 else None

            try:
                yield result
            finally:
                child.kill()
