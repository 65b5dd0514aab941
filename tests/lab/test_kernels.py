"""Kernels that are started ahead, and what is left of them afterwards."""

import json
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from tiny_notebooks import BUSY, SOURCE, busy_command, still_running, wait_for, write_notebook

from kernelproof.lab.ipykernels import kernel_pool
from kernelproof.lab.ipykernels.kernel_pool import batch_size, kernels_for, preloads
from kernelproof.lab.project import Project
from kernelproof.lab.runner import notebooks


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """A folder that kernels work in and import from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{SOURCE}")
    monkeypatch.setattr(kernel_pool, "batch_size", lambda: 2)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    return tmp_path


def execute(project, path, kernel):
    return notebooks.execute(project, path, Path(path.name), {}, lambda: None, kernel)


def kernels_running():
    return [child for child in still_running(psutil.Process().children()) if "kernel_process" in str(child.cmdline())]


def test_a_whole_batch_is_idle_before_a_notebook_starts(project, importable, monkeypatch):
    (importable / "slow.py").write_text("import time; time.sleep(1); open('slow is in', 'w').close()")
    monkeypatch.setattr(kernel_pool, "_PRELOADS", {"# first": ["colorsys"], "# second": ["slow"]})
    first = write_notebook(
        project,
        "1",
        "assert not {'importlib', 'sys', 'module', 'modules', 'colorsys'} & set(dir())  # first",
        "import os, sys; assert os.path.exists('slow is in') and 'colorsys' in sys.modules and len(In) == 4",
        "import atexit; atexit.register(lambda: open('exit handler ran', 'w').close()); os.system('echo from fd 1')",
    )
    others = [write_notebook(project, name, "pass  # second") for name in "23"]
    with kernels_for(project.root, [first, *others]) as pool:
        kernel = pool.take(first)
        assert len(kernels_running()) == 2
        assert execute(project, first, kernel) is None
        assert len(kernels_running()) == 1
    assert not kernels_running()
    assert (importable / "exit handler ran").exists()
    assert "from fd 1\n" in (importable / "1.log").read_text()


def test_a_preload_that_raises_or_crashes_is_harmless(project, importable, monkeypatch):
    (importable / "crashes.py").write_text("import os; os._exit(3)")
    monkeypatch.setattr(kernel_pool, "_PRELOADS", {"# first": ["colorsys", "absent"], "# second": ["crashes"]})
    paths = [write_notebook(project, name, f"pass  # {name}") for name in ("first", "second")]
    with kernels_for(project.root, paths) as pool:
        assert execute(project, paths[0], pool.take(paths[0])) is None
        assert pool.take(paths[1]) is None
        assert not kernels_running()


def test_a_notebook_that_sets_variables_makes_its_own_imports(project, importable):
    code = "from kernelproof.lab import Run"
    assert preloads(write_notebook(project, "plain", code)) == ["kernelproof.lab"]
    for setting in ("os.environ['OMP_NUM_THREADS'] = '2'", "%env RAYON_NUM_THREADS=2"):
        assert preloads(write_notebook(project, "sets", setting, code)) == []


def test_every_committed_notebook_is_preloaded():
    assert [path.name for path in Project(SOURCE.parent).notebooks() if "kernelproof.lab" not in preloads(path)] == []


@pytest.mark.parametrize(("cores", "gibibytes", "expected"), [(2, 100, 2), (64, 500, 13), (16, 17, 4), (16, 1, 1)])
def test_a_batch_fits_the_machine(monkeypatch, cores, gibibytes, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(kernel_pool, "host_bytes", lambda: gibibytes * 2**30)
    assert batch_size() == expected


@pytest.mark.thorough
def test_preloading_changes_nothing_that_a_notebook_sees(project, importable, monkeypatch):
    code = """
import json, os, sys
from kernelproof.lab import style
import matplotlib.pyplot as plt, torch, transformers.models.auto.tokenization_auto  # as studies.gputok does
plt.close(plt.figure())
seen = [sorted(dir()), dict(os.environ), sys.path, plt.get_backend(), repr(plt.rcParams), torch.get_num_threads()]
with open("seen", "a") as file:
    print(json.dumps([*seen, torch.cuda.is_initialized()]), file=file)
"""
    path = write_notebook(project, "1", code, "plt.plot([1, 2]);")
    monkeypatch.setattr(kernel_pool, "_PREPARES_ITS_IMPORTS", re.compile("it only reads them"))
    assert len(preloads(path)) == 2
    with kernels_for(project.root, [path]) as pool:
        ahead = pool.take(path)
        assert ahead
        for kernel in (ahead, None):
            assert execute(project, path, kernel) is None
            assert "image/png" in notebooks.read(Path(path.name)).cells[-1].outputs[0].data
    preloaded, plain = map(json.loads, (importable / "seen").read_text().splitlines())
    assert preloaded == plain


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=str)
def test_nothing_outlives_the_runner(project, tmp_path, number):
    write_notebook(project, "1_busy", BUSY)
    write_notebook(project, "2_waits", "pass")
    with busy_command(tmp_path, "run", "-p", "device", "cpu") as (runner, descendants):
        assert len(descendants) >= 2 + min(batch_size(), 2)
        runner.send_signal(number)
        assert runner.wait(30) == (130 if number == signal.SIGINT else -number)
        assert wait_for(lambda: not still_running(descendants), 15 if number == signal.SIGKILL else 0.5)
        assert "Traceback" not in (errors := runner.stderr.read()) and "Task" not in errors
    assert not list(tmp_path.glob("scratch*"))
