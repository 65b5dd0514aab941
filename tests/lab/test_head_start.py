"""Untimed work runs side by side, and is over before anything is timed."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import nbformat
import psutil
import pytest
from tiny_notebooks import write_notebook

from kernelproof.lab.bench import processes
from kernelproof.lab.runner import head_start
from kernelproof.lab.runner.jobs import make_plan
from kernelproof.lab.runner.terminal import run_all

SAVE = "from kernelproof.lab import Run\nRun({!r}, profile=profile, label=label, device=device).save()"


def write(project, name, code, timed=True):
    write_notebook(project, name, f"import time; from pathlib import Path\n{code}", SAVE.format(name))
    if not timed:
        notebook = nbformat.read(path := project.root / "notebooks" / f"{name}.ipynb", 4)
        notebook.metadata["kernelproof"] = {"timed": False}
        nbformat.write(notebook, path)


def test_a_call_apart_gives_its_result_or_none():
    with processes.run_in_subprocess(os.getpid) as pid, processes.run_in_subprocess(partial(int, "x")) as failed:
        assert isinstance(pid(), int) and pid() != os.getpid()
        assert failed() is None


def test_a_late_call_is_ended_with_its_block():
    before = set(psutil.Process().children())
    with processes.run_in_subprocess(partial(time.sleep, 600), background=True) as result:
        (child,) = set(psutil.Process().children()) - before
        assert result(0.05) is None and child.is_running()
    assert not child.is_running()


def test_programs_get_ready_together_and_go_on_in_turn():
    code = "import time; ready = time.time(); print(flush=True); input(); a = time.time(); time.sleep(0.05)\n"
    command = [sys.executable, "-c", code + "print(ready, a, time.time())"]
    first, second = (list(map(float, out.split())) for out in processes.outputs_in_turn([command] * 2))
    assert second[0] < first[1] and first[2] < second[1]


def test_a_machine_without_a_gpu_takes_no_head_start(project):
    write(project, "02_any", "pass")
    assert not head_start.has_room(make_plan(project, given=[("device", "cpu")]))


@pytest.mark.thorough
def test_untimed_notebooks_overlap_and_a_failed_one_gets_its_own_turn(project, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "src"), prepend=":")
    monkeypatch.setattr(head_start, "has_room", lambda _: True)
    monkeypatch.chdir(tmp_path)
    meet = "Path({!r}).touch()\nwhile not Path({!r}).exists(): time.sleep(0.05)"
    write(project, "02_timed", "assert all(Path(f).exists() for f in ['a', 'b', 'rehearsed']); Path('timed').touch()")
    write(project, "03_a", meet.format("a", "b"), timed=False)
    write(project, "04_b", meet.format("b", "a"), timed=False)
    write(project, "05_only_alone", "assert Path('timed').exists()", timed=False)

    plan = make_plan(project, given=[("device", "cpu")])
    assert run_all(plan, resume=False, rehearsals=lambda _: [Path("rehearsed").touch, partial(int, "x")]) == 0
    done = [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if ": done in" in line]
    assert done == ["[1/4] 03_a", "[2/4] 04_b", "[3/4] 02_timed", "[4/4] 05_only_alone"]
