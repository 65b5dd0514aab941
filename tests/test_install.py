"""What `run_all.sh` installs, with which installer, and when it refuses. Python, uv and nvidia-smi are mocks."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """
case "$1 $2" in
"-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
"-m kernelproof") echo "$*" >>"$HOME/calls" ;;
"-m pip") shift && echo "$*" >>"$HOME/calls" && test ! -e "$HOME/pip fails" ;;
*_base_executable*) echo "$0" ;;
"- "*) test -e "$HOME/installed" || echo "It lacks torch." ;;
esac
"""
UV = 'echo "uv $*" >>"$HOME/calls" && test ! -e "$HOME/uv fails"'
P100, V100, T4 = "Tesla P100-PCIE-16GB, 6.0", "Tesla V100-SXM2-16GB, 7.0", "Tesla T4, 7.5"


def nvidia_smi(cuda, *cards):
    """Without cards, it is from before driver 510, which added `compute_cap`."""
    rows = "".join(f"echo '{index}, GPU-{index}a1b2c3d, {card}'; " for index, card in enumerate(cards))
    unknown = """echo 'Field "compute_cap" is not a valid field to query.'; exit 2"""
    script = f"""
case "$*" in
"") echo "| NVIDIA-SMI 1.2.3    Driver Version: 1.2.3    CUDA Version: {cuda}     |" ;;
"--query-gpu=index,uuid,name,compute_cap --format=csv,noheader") {rows or unknown} ;;
*) exit 2 ;;
esac
"""
    return {"nvidia-smi": script}


@pytest.fixture
def setup(tmp_path):
    """Runs the script in a checkout of its own, and gives its exit status and the installers' calls."""
    shutil.copytree(ROOT / "constraints", tmp_path / "constraints")
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / "bin").mkdir()
    for name in ("bash", "cat", "cksum", "cp", "dirname", "head", "mkdir", "rm", "sed"):
        (programs / name).symlink_to(shutil.which(name))

    def run(arguments="setup", variables=None, **mocks):
        for name, script in {"python3": PYTHON, **mocks}.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        (calls := tmp_path / "calls").write_text("")
        environment = {"PATH": programs, "HOME": tmp_path, **(variables or {})}
        done = subprocess.run(["./run_all.sh", *arguments.split()], cwd=tmp_path, env=environment)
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


@pytest.mark.parametrize("arguments", ["", "setup", "lab", "test", "doctor", "--only bpe -p device cuda"])
def test_an_old_card_is_refused_before_anything_is_installed(setup, tmp_path, capfd, arguments):
    assert setup(arguments, **nvidia_smi("12.8", P100)) == (2, [])
    assert not (tmp_path / ".venv").exists()
    said = capfd.readouterr().err
    assert "Tesla P100-PCIE-16GB (compute capability 6.0)" in said and "Kaggle" not in said
    assert said.endswith(f"run: CUDA_VISIBLE_DEVICES= ./run_all.sh {arguments}".rstrip() + "\n")


@pytest.mark.parametrize(
    ("machine", "variables", "reason"),
    [
        (("13.0", P100, V100), {}, "6.0) and Tesla V100"),
        (("13.0", P100), {"CUDA_VISIBLE_DEVICES": "0"}, "P100"),
        (("13.0", T4, V100), {"CUDA_VISIBLE_DEVICES": "GPU-1a1b"}, "V100"),
        (("13.0", T4, V100), {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "V100"),
        (("12.8", P100), {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}, "On Kaggle, choose the T4"),
        (("11.4",), {}, "supports only CUDA 11"),
    ],
)
def test_the_refusal_gives_its_reason(setup, capfd, machine, variables, reason):
    assert setup("", variables, **nvidia_smi(*machine)) == (2, [])
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize(
    ("machine", "arguments", "variables", "pinned"),
    [
        (("13.0", T4), "", {}, "cuda13"),
        (("12.8", "NVIDIA GeForce RTX 5090, 12.0"), "", {}, "cuda12"),
        (("13.2", "NVIDIA B200, 10.0"), "", {}, "cuda13"),
        (("13.0", "NVIDIA Graphics Device, [N/A]"), "", {}, "cuda13"),
        (("13.0", P100, T4), "", {}, "cuda13"),
        (("13.0", P100, T4), "", {"CUDA_VISIBLE_DEVICES": "0"}, "cuda13"),  # CUDA puts the fastest first
        (("13.0", P100, T4), "", {"CUDA_VISIBLE_DEVICES": "1,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "cuda13"),
        (("13.0", P100, T4), "", {"CUDA_VISIBLE_DEVICES": "MIG-0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "cuda13"),
        (("13.0", T4), "", {"CUDA_VISIBLE_DEVICES": ""}, "cuda13"),
        (("13.0", P100), "", {"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        (("13.0", P100), "", {"CUDA_VISIBLE_DEVICES": "-1"}, "cpu"),
        (("13.0", P100), "--only bpe -p device cpu", {}, "cpu"),
        (("13.0", P100), "sweep bpe --grid device=cpu", {}, "cpu"),
        (("13.0", P100), "report", {}, "cpu"),
        (("11.4",), "-p device cpu", {}, "cpu"),
    ],
)
def test_every_other_machine_gets_its_set_and_runs(setup, machine, arguments, variables, pinned):
    status, (*installs, command) = setup(arguments, variables, **nvidia_smi(*machine))
    assert status == 0 and command.startswith("-m kernelproof ")
    assert installs and all(f"constraints/{pinned}.txt" in call for call in installs)


def test_an_environment_that_is_there_changes_nothing_but_that_doctor_runs(setup, tmp_path):
    (tmp_path / "installed").touch()
    assert setup("", **nvidia_smi("12.8", P100)) == (2, [])
    assert setup("doctor", **nvidia_smi("12.8", P100)) == (0, ["-m kernelproof doctor"])
