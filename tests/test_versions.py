"""The project beside other releases of torch, Triton and CuPy. The thorough tests download them, several GB in all."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import nbformat
import pytest
import torch
from packaging.requirements import Requirement

from kernelproof.gpu import streams
from kernelproof.gpu.device import resolve_device
from kernelproof.gpu.triton_launch import TESTED_TRITONS, Launcher

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests" / "support"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
OUTSIDE = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHONPATH", "KERNELPROOF_ROOT", "TRITON_", "PYTEST_"))
}
STRICT = {"PYTHONWARNINGS": "error:TRITON_DEFAULT_FP_FUSION"}  # Triton 3.9's, for a launch that leaves fusion open

# From googlecolab/backend-info: the image of May 2026, on which Kaggle's is built, and that of August.
JUPYTER = "ipykernel==6.17.1 ipython==7.34.0 jupyter_client==7.4.9 pyzmq==26.2.1 traitlets==5.7.1 pip==24.1.2"
COMMON = f"""{JUPYTER} cloudpickle==3.1.2 jinja2==3.1.6 matplotlib==3.10.0 pillow==11.3.0 psutil==5.9.5 pyarrow==18.1.0
    pyyaml==6.0.3 rich==13.9.4 scikit-learn==1.6.1 seaborn==0.13.2 tokenizers==0.22.2 tqdm==4.67.3 triton==3.6.0"""
KAGGLE = f"""{COMMON} filelock==3.29.0 fonttools==4.62.1 huggingface_hub==1.11.0 nbconvert==6.4.5 nbformat==5.10.4
    numpy==2.0.2 pandas==2.2.2 pydantic==2.12.3 tiktoken==0.12.0 transformers==5.0.0
    torch==2.10.0 cupy-cuda12x==14.0.1 cuda-bindings==12.9.4"""
COLAB = f"""{COMMON} filelock==3.32.3 fonttools==4.63.0 huggingface_hub==1.27.0 nbclient==0.10.4 nbformat==5.11.1
    numpy==2.1.3 pandas==2.2.3 pydantic==2.13.4 tiktoken==0.14.0 transformers==5.15.0"""
COLAB_CUDA = "torch==2.11.0+cu128 cupy-cuda12x==14.0.1 cuda-bindings==12.9.7"  # that build of torch is not on PyPI


def call(*command, cwd=ROOT, **variables):
    done = subprocess.run(command, cwd=cwd, env=OUTSIDE | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def uv(*arguments):
    if not (program := shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")):
        pytest.skip("needs uv: install the dev extra")
    return call(program, *arguments)


def pins(text):
    return dict(pin.lower().replace("_", "-").split("==") for pin in text.split() if "==" in pin)


@pytest.fixture
def scratch(tmp_path):
    """pytest would keep the environments of its last three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def clone(scratch):
    """A repository of the working tree as it stands."""
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (scratch / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, scratch / "clone" / name)
    for arguments in ["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]:
        call("git", *arguments, cwd=scratch / "clone")
    return scratch / "clone"


def environment_with(folder, *requirements):
    """Its Python."""
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", *requirements)
    return folder / "venv" / "bin" / "python"


def installed(python):
    return pins(uv("pip", "freeze", "--python", python))


@pytest.mark.parametrize("image", [KAGGLE, f"{COLAB} {COLAB_CUDA}"], ids=["kaggle", "colab"])
def test_our_bounds_admit_what_the_hosted_images_ship(image):
    extras, shipped = PROJECT["optional-dependencies"], pins(image)
    wanted = [Requirement(line) for line in (*PROJECT["dependencies"], *extras["notebooks"], *extras["cuda12"])]
    specifiers = [(requirement.name.replace("_", "-"), requirement.specifier) for requirement in wanted]
    assert {name for name, _ in specifiers} - shipped.keys() == {"faiss-cpu", "papermill", "scipy"}  # with scikit-learn
    assert [name for name, specifier in specifiers if name in shipped and shipped[name] not in specifier] == []


def test_the_private_launch_gives_the_driver_what_the_public_one_does(tmp_path):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the real driver is tested instead")
    call(sys.executable, SUPPORT / "launch_triton.py", tmp_path, PYTHONPATH=str(ROOT / "src"), **STRICT)


@pytest.mark.gpu
@pytest.mark.parametrize("tested", [True, False])
def test_a_launcher_is_right_on_the_card_with_the_private_launch_and_without(monkeypatch, tested):
    import triton
    import triton.language as tl

    @triton.jit(do_not_specialize=["step"])
    def count_up(out_ptr, step, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + places, places * step)

    if not tested:
        monkeypatch.setattr(triton, "__version__", "4.0.0")
    public, device, launcher = [], resolve_device(), Launcher(count_up, 128, carveout=25)
    count_up.add_pre_run_hook(lambda *_, **__: public.append(None))
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for programs, step in (2, 3), (5, 1), (3, -7):
            out = torch.zeros(programs * 128, dtype=torch.int32, device=device)
            launcher("any", programs, streams.current_stream(device), out, step)
            assert out.tolist() == [place * step for place in range(len(out))]
    assert len(public) == (1 if triton.__version__ in TESTED_TRITONS else 3)


@pytest.mark.thorough
@pytest.mark.parametrize("version", TESTED_TRITONS)
def test_each_tested_triton_takes_our_private_launch_and_our_gluon(scratch, version):
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", scratch / "site", f"triton=={version}")
    variables = {"PYTHONPATH": os.pathsep.join([str(scratch / "site"), str(ROOT / "src")]), **STRICT}
    assert call(sys.executable, "-c", "import triton; print(triton.__version__)", **variables).strip() == version
    call(sys.executable, SUPPORT / "launch_triton.py", scratch, "gluon", **variables)
    call(sys.executable, SUPPORT / "compile_tlx_design.py", "float16", "0", **variables)


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["==2.11.*", "==2.12.*", "==2.13.*", "==2.14.*", "==2.15.*", "==2.16.*", ""])
def test_the_cuda13_extra_changes_nothing_that_torch_brings(tmp_path, release):
    def resolve(*arguments):
        options = "--no-annotate", "--no-header", "--python", sys.executable
        return uv("pip", "compile", *options, *arguments)

    (wanted := tmp_path / "torch.in").write_text(f"torch{release}")
    (pinned := tmp_path / "torch.txt").write_text(resolve(wanted))
    together = resolve("pyproject.toml", "--extra", "lab", "--extra", "cuda13", "--constraint", pinned)
    assert pins(pinned.read_text()).items() <= pins(together).items()


@pytest.mark.thorough
def test_the_cuda12_extra_brings_a_torch_for_cuda_12():
    resolved = pins(uv("pip", "compile", "--no-annotate", "--no-header", "pyproject.toml", "--extra", "cuda12"))
    assert "nvidia-cuda-nvrtc-cu12" in resolved and "nvidia-cuda-nvrtc" not in resolved


@pytest.mark.thorough
def test_the_cuda12_extra_keeps_a_newer_torch_for_cuda_12(scratch, clone):
    """PyPI has none, so only the metadata of Colab's is installed."""
    python, version = environment_with(scratch, "pip==24.1.2"), pins(COLAB_CUDA)["torch"]
    (site,) = python.parents[1].glob("lib/*/site-packages")
    (site / f"torch-{version}.dist-info").mkdir()
    (site / f"torch-{version}.dist-info" / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: cuda-bindings<13,>=12.9.4\n"
    )
    report = call(python, "-m", "pip", "install", "--quiet", "--dry-run", "--report", "-", f"{clone}[cuda12]")
    added = {entry["metadata"]["name"] for entry in json.loads(report)["install"]}
    assert "cupy-cuda12x" in added and "torch" not in added


@pytest.mark.thorough
def test_the_newest_set_compiles_every_kernel(scratch, clone):
    python = environment_with(scratch, "torch")
    before = installed(python)
    uv("pip", "install", "--python", python, f"{clone}[test,cuda13]")
    assert before.items() <= installed(python).items()
    assert before["triton"] in TESTED_TRITONS, "add it there, and run this file again"

    call(python, SUPPORT / "compile_with_cupy.py", "75", "90", "120")
    chosen = "tests/gpu", "tests/studies", "-m", "not gpu and not thorough", "-k", "compile or _fit"
    report = call(python, "-m", "pytest", *chosen, cwd=clone, **STRICT)
    assert "needs NVRTC" not in report


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("image", "cupy"), [(KAGGLE, "cupy-cuda12x"), (f"{COLAB} torch==2.11.0", "cupy-cuda13x")], ids=["kaggle", "colab"]
)
def test_the_documented_cell_runs_a_notebook_and_replaces_no_package(scratch, clone, image, cupy):
    python = environment_with(scratch, *image.split())
    before = installed(python)
    page = (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
    (cell,) = re.findall(r"(?s)```python\n(.*?)```", page)
    cell, urls = re.subn(r"https://[^\"]+", f"file://localhost{clone}", cell)
    assert urls == 1

    (work := scratch / "content").mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]), work / "cell.ipynb")
    script = (
        "import nbclient, nbformat; notebook = nbformat.read('cell.ipynb', 4)\n"
        "nbformat.write(nbclient.execute(notebook, kernel_name='python3', timeout=None), 'cell.ipynb')"
    )
    call(python, "-c", script, cwd=work, PATH=os.pathsep.join([str(python.parent), os.defpath]))
    outputs = nbformat.read(work / "cell.ipynb", 4).cells[0].outputs
    printed = "".join(output.get("text", "") for output in outputs)
    assert list(work.glob("data/results/*/00_scorecard/claims.csv")), printed
    assert any("image/png" in output.get("data", ()) for output in outputs), printed

    after = installed(python)
    assert before.items() <= after.items()
    assert [name for name in after if name.startswith("cupy")] == [cupy]
    call(python, SUPPORT / "compile_with_cupy.py", "75")
