"""An IPython kernel that ends with the process that started it, and takes its own children along.

It is run by its path, so that nothing heavy is imported before the watch begins.
"""

import atexit
import os
import signal
import threading
import time

GRACE_SECONDS = 3  # for an interrupted cell to remove its scratch files


def _end_with_the_runner(pipe: int) -> None:
    """The runner never writes to this pipe, so the read returns when it has gone, even by SIGKILL."""
    os.read(pipe, 1)
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGINT)
        time.sleep(GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def main() -> None:
    atexit.register(os._exit, 0)  # runs after every other exit handler, and skips the slow teardown of the modules
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_the_runner, args=(pipe,), daemon=True).start()

    from ipykernel.kernelapp import launch_new_instance

    launch_new_instance()


if __name__ == "__main__":
    main()
