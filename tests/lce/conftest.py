import pytest
import torch

from kernelproof.gpu.device import resolve_device
from kernelproof.lce import dispatch


def keep_off_hopper(monkeypatch):
    monkeypatch.setattr("kernelproof.lce.cuda.forward._suits_hopper", lambda *arguments: False)


@pytest.fixture
def triton_device(kernel_device, monkeypatch):
    """Where `linear_compress` runs its Triton kernels: on the GPU, or in the interpreter."""
    monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: tensor.device == kernel_device)
    keep_off_hopper(monkeypatch)
    return kernel_device


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("fastest", "triton")])
def gpu(request, monkeypatch):
    """The GPU, once with the kernel that a user gets, and on Hopper once more with the one that other cards get."""
    device = resolve_device()
    if request.param == "triton":
        if torch.cuda.get_device_capability(device) != (9, 0):
            pytest.skip("this card's fastest kernel is the Triton one")
        keep_off_hopper(monkeypatch)
    return device


@pytest.fixture(
    params=["reference", "interpreter", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("fastest", "triton"))]
)
def device(request, monkeypatch):
    """Each way in which `linear_compress` can run."""
    if request.param == "reference":
        return torch.device("cpu")
    if request.param == "interpreter":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the real kernels run instead")
        request.getfixturevalue("host_stream")
        monkeypatch.setattr(dispatch, "on_gpu", lambda tensor: True)
    if request.param != "fastest":
        keep_off_hopper(monkeypatch)
    return torch.device("cpu") if request.param == "interpreter" else resolve_device()


@pytest.fixture
def lowered_precision():
    """The settings under which torch's own fp32 products lose the most digits."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision(before)
