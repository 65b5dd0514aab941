import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import copies
import pytest
import torch
from host_stream import HostStream
from rank_files import fetch_rank_files
from samples import GPT2

from kernelproof.bpe.vocab import loading
from kernelproof.gpu import jit, streams
from kernelproof.gpu.device import resolve_device
from kernelproof.lab import display
from kernelproof.lab.project import Project
from kernelproof.studies.gputok.reference import tiktoken_encoding

_HOST_STREAM = HostStream()

# The tests keep their tables apart from the user's, and share them between processes and runs.
os.environ.setdefault("KERNELPROOF_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "kernelproof"))

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined
    gc.set_threshold(100_000)  # vocabularies are millions of objects. On a GPU, garbage may hold memory that is scarce
    if find_spec("triton"):
        import quick_interpreter

        quick_interpreter.install()


def pytest_runtest_setup(item):
    # An unusable GPU raises here, so a broken set-up fails the GPU tests instead of skipping them.
    if item.get_closest_marker("gpu") and resolve_device().type != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    jit.load_kernel.cache_clear()  # a test that acted as a lesser card has lowered its kernels' limit on shared memory


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keeps imports and cached vocabularies out of later collections, of which the notebooks ask for many."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def oracle():
    """tiktoken's GPT-2, built by tiktoken from the hub's files."""
    return tiktoken_encoding(GPT2)


@pytest.fixture(scope="session")
def vocabulary():
    return loading.from_pretrained(GPT2)


@pytest.fixture(scope="session")
def rank_files(oracle):
    """A folder with Llama 3's and Qwen's ranks, in which tiktoken also finds its own. `copies` adds the rest."""
    folder = fetch_rank_files(oracle)
    for name in ("Llama 3", "Qwen"):
        copies.path_of(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture
def host_stream(monkeypatch):
    """Sends every kernel launch to the host build."""
    monkeypatch.setattr(streams, "current_stream", lambda device: _HOST_STREAM)
    return _HOST_STREAM


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """Where a test's kernels run: on the GPU, or in Triton's interpreter and the host build."""
    if request.param == "gpu":
        return resolve_device()
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the real kernels run instead")
    return request.getfixturevalue("host_stream").device


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project with the real claims, in a folder whose name is awkward on purpose."""
    root = tmp_path / "my {project}"
    (root / "notebooks").mkdir(parents=True)
    (root / "data").mkdir()
    shutil.copy(Path(__file__).parents[1] / "data" / "claims.toml", root / "data")
    monkeypatch.setenv("KERNELPROOF_ROOT", str(root))
    return Project.find()


@pytest.fixture
def shown(monkeypatch):
    """Whatever a notebook would display: the HTML of notes and tables, and the bytes of pictures."""
    seen = []
    monkeypatch.setattr(
        display, "display", lambda item, raw=False: seen.append(item["text/html"] if raw else item.data)
    )
    return seen
