"""Which installer `run_all.sh setup` calls, and with what. Python and uv are mocks that record their arguments."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """
case "$1 $2" in
"-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
"-m pip") shift && echo "$*" >>"$HOME/calls" && test ! -e "$HOME/pip fails" ;;
*_base_executable*) echo "$0" ;;
esac
"""
UV = 'echo "uv $*" >>"$HOME/calls" && test ! -e "$HOME/uv fails"'


@pytest.fixture
def setup(tmp_path):
    """Runs the script in a checkout of its own, and gives its exit status and the installers' calls."""
    shutil.copytree(ROOT / "constraints", tmp_path / "constraints")
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / "bin").mkdir()
    for name in ("bash", "cat", "cksum", "cp", "dirname", "head", "mkdir", "rm", "sed"):
        (programs / name).symlink_to(shutil.which(name))

    def run(**mocks):
        for name, script in {"python3": PYTHON, **mocks}.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        (calls := tmp_path / "calls").write_text("")
        done = subprocess.run([tmp_path / "run_all.sh", "setup"], env={"PATH": programs, "HOME": tmp_path})
        return done.returncode, calls.read_text().splitlines()

    return run


@pytest.mark.parametrize(("mocks", "installer"), [({"uv": UV}, "uv pip install --python "), ({}, "pip install ")])
def test_uv_installs_if_it_is_there_and_pip_otherwise(setup, mocks, installer):
    status, calls = setup(**mocks)
    assert status == 0
    assert [call.split()[-1] for call in calls] == [".[dev,nvrtc,fbgemm-cpu]", ".[peers]"]
    assert all(call.startswith(installer) and "--constraint constraints/cpu.txt" in call for call in calls)
    assert setup(**mocks) == (0, [])


def test_pip_takes_over_from_a_uv_that_fails(setup, tmp_path):
    (tmp_path / "uv fails").touch()
    status, calls = setup(uv=UV)
    assert (status, [call.split()[0] for call in calls]) == (0, ["uv", "pip", "uv", "pip"])


def test_a_failed_install_is_tried_again(setup, tmp_path):
    (tmp_path / "pip fails").touch()
    assert setup()[0] == 2
    (tmp_path / "pip fails").unlink()
    status, calls = setup()
    assert (status, len(calls)) == (0, 2)
