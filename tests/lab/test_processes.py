"""Calls and programs in fresh interpreters."""

import os
import sys
import time
from functools import partial

import psutil

from kernelproof.lab.bench import processes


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
