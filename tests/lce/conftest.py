import pytest
import torch
from marks import thorough

from kernelproof.gpu.card import card_of
from kernelproof.gpu.device import resolve_device
from kernelproof.lce import dispatch

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("fastest", "mma", "triton")]


def prefer(kernels, monkeypatch):
    """Triton's kernels then serve everything, or those with mma.sync everything that they can."""
    monkeypatch.setattr("kernelproof.lce.cuda.forward._suits_hopper", lambda *arguments: False)
    if kernels == "triton":
        monkeypatch.setattr("kernelproof.lce.cuda.mma.suits", lambda *arguments: False)
    else:
        monkeypatch.setattr("kernelproof.lce.cuda.mma.WITH_FASTER_INSTRUCTIONS", ())


def gpu_with(kernels, monkeypatch):
    device = resolve_device()
    if kernels == "mma" and card_of(device).architecture not in (90, 100):
        pytest.skip("this card's fastest kernel is the one with mma.sync")
    if kernels != "fastest":
        prefer(kernels, monkeypatch)
    return device


@pytest.fixture
def triton_device(kernel_device, monkeypatch):
    """Where `linear_compress` runs its Triton kernels: on the GPU, or in the interpreter."""
    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: tensor.device == kernel_device)
    prefer("triton", monkeypatch)
    return kernel_device


@pytest.fixture(params=ON_GPU)
def gpu(request, monkeypatch):
    """The GPU, with the kernels that a user gets, and with those that other cards get."""
    return gpu_with(request.param, monkeypatch)


@pytest.fixture(params=["reference", "interpreter", thorough("host build"), *ON_GPU])
def device(request, monkeypatch):
    """Each way in which `linear_compress` can run."""
    if request.param in ("interpreter", "host build"):
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the real kernels run instead")
        request.getfixturevalue("host_stream")
        monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
        prefer("triton" if request.param == "interpreter" else "mma", monkeypatch)
    elif request.param != "reference":
        return gpu_with(request.param, monkeypatch)
    return torch.device("cpu")


@pytest.fixture
def lowered_precision():
    """The settings under which torch's own fp32 products lose the most digits."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision(before)
