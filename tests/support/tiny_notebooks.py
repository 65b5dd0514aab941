"""Notebooks of a few lines, and the command line as a real process that can be sent signals."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import psutil
from nbformat.v4 import new_code_cell, new_notebook

SOURCE = Path(__file__).parents[2] / "src"
# Holds a scratch folder and two children, one of them deaf to Ctrl-C, and says so by making the file "busy".
BUSY = """
import pathlib, subprocess, tempfile, time
with tempfile.TemporaryDirectory(dir=".", prefix="scratch"):
    children = [subprocess.Popen(["sh", "-c", script]) for script in ("sleep 300", "trap '' INT TERM; sleep 300")]
    time.sleep(0.2)
    pathlib.Path("busy").touch()
    time.sleep(300)
"""


def write_notebook(project, name, *code, parameters=""):
    defaults = f"profile = None\nlabel = None\ndevice = None\n{parameters}"
    cells = [new_code_cell(defaults, metadata={"tags": ["parameters"]}), *map(new_code_cell, code)]
    kernelspec = {"name": "someone-elses-kernel", "display_name": "Gone"}
    path = project.root / "notebooks" / f"{name}.ipynb"
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), path)
    return path


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def still_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


@contextmanager
def busy_command(folder, *arguments):
    """The command's process and all its descendants, once a notebook has reached BUSY."""
    # A test run that a shell put in the background would pass on its deafness to Ctrl-C.
    code = "import signal, sys; signal.signal(2, signal.default_int_handler); from kernelproof.cli import main"
    command = [sys.executable, "-c", f"{code}; sys.exit(main())", *arguments]
    environment = os.environ | {"PYTHONPATH": str(SOURCE)}
    descendants = []
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: (folder / "busy").exists() or process.poll() is not None, 240)
            assert (folder / "busy").exists()
            descendants = psutil.Process(process.pid).children(recursive=True)
            yield process, descendants
        finally:
            for survivor in [process, *still_running(descendants)]:
                survivor.kill()
