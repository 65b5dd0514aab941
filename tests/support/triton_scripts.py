"""Runs a `compile_*.py` script in a process of its own, where Triton compiles instead of interpreting."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from resource_usage import nvrtc


def require_compilers():
    pytest.importorskip("triton")
    if not nvrtc():
        pytest.skip("needs NVRTC: install the nvrtc extra")


def check_compile_script(script, *arguments):
    require_compilers()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
