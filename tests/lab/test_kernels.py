"""A notebook's kernel, and what is left of it afterwards."""

import signal
from pathlib import Path

import psutil
import pytest
from tiny_notebooks import BUSY, busy_command, still_running, wait_for, write_notebook

from kernelproof.lab.runner import notebooks


def execute(project, *code):
    return notebooks.execute(project, write_notebook(project, "1", *code), Path("1.ipynb"), {}, lambda: None)


def kernels_running():
    return [child for child in still_running(psutil.Process().children()) if "kernel_process" in str(child.cmdline())]


def test_a_kernel_runs_its_exit_handlers_and_logs_its_output(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import atexit, os; atexit.register(lambda: open('exit handler ran', 'w').close())"
    assert execute(project, code, "os.system('echo from fd 1')") is None
    assert not kernels_running()
    assert (tmp_path / "exit handler ran").exists()
    assert "from fd 1\n" in (tmp_path / "1.log").read_text()


def test_a_kernel_that_does_not_exit_in_time_is_killed_with_its_children(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
import atexit, pathlib, subprocess, time
pathlib.Path("pid").write_text(str(subprocess.Popen(["sleep", "300"], start_new_session=True).pid))
atexit.register(time.sleep, 300)
"""
    assert execute(project, code) is None
    assert not kernels_running()
    pid = int((tmp_path / "pid").read_text())
    assert wait_for(lambda: pid not in [process.pid for process in still_running(psutil.process_iter())], 5)


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=str)
def test_nothing_outlives_the_runner(project, tmp_path, number):
    write_notebook(project, "1_busy", BUSY)
    write_notebook(project, "2_waits", "pass")
    with busy_command(tmp_path, "run", "-p", "device", "cpu") as (runner, descendants):
        assert len(descendants) >= 3
        runner.send_signal(number)
        assert runner.wait(30) == (130 if number == signal.SIGINT else -number)
        assert wait_for(lambda: not still_running(descendants), 15 if number == signal.SIGKILL else 0.5)
        assert "Traceback" not in (errors := runner.stderr.read()) and "Task" not in errors
    assert not list(tmp_path.glob("scratch*"))
