"""The child of a `Worker`. It is run by its path, so that it imports nothing of the package."""

import os
import pickle
import queue
import sys
import threading
import traceback
from typing import IO


def _receive(pipe: IO[bytes], requests: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes when the parent has gone, even by SIGKILL."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _answer(request: bytes) -> bytes:
    try:
        function, arguments, keywords = pickle.loads(request)
        return pickle.dumps((function(*arguments, **keywords), False))
    except Exception as error:
        error.add_note(f"In the worker:\n{traceback.format_exc()}")
        # Unpickling a peer's own class of error would import that peer in the parent.
        is_shared = type(error).__module__.partition(".")[0] in ("builtins", "kernelproof", "torch")
        return pickle.dumps((error if is_shared else RuntimeError(f"{type(error).__name__}: {error}"), True))


def main() -> None:
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)  # what a library prints must not reach the answers
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(incoming, requests), daemon=True).start()
    while True:
        pickle.dump(_answer(requests.get()), outgoing)
        outgoing.flush()


if __name__ == "__main__":
    main()
