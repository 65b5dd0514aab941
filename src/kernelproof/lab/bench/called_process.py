"""The child of `run_in_subprocess`. It is run by its path, so that the watch begins before any import."""

import os
import pickle
import sys
import threading
from pathlib import Path


def _end_with_the_caller() -> None:
    """The caller never writes to this pipe, so the read returns when it has gone, even by SIGKILL."""
    os.read(0, 1)
    os._exit(1)


def main(request: Path, answer: Path, niceness: int) -> None:
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(niceness)
    answer.write_bytes(pickle.dumps(pickle.loads(request.read_bytes())()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
