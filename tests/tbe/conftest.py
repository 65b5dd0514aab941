import pytest
import torch
from host_stream import HostStream
from tbe_oracles import Oracle, count_rows

from kernelproof.gpu import streams
from kernelproof.tbe import TableBatchedEmbeddingBag


@pytest.fixture
def host_kernels(host_stream, monkeypatch):
    """Makes modules on the CPU run the kernels, in Triton's interpreter and the host build."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the real kernels run instead")
    monkeypatch.setattr("kernelproof.tbe.engine.has_kernels", lambda device: True)
    monkeypatch.setattr("kernelproof.tbe.cuda.update.FEWEST_PROGRAMS", 1)  # the interpreter is slow per program
    monkeypatch.setattr("kernelproof.tbe.cuda.update.FEWEST_SHARES", 2)


@pytest.fixture
def act_as_turing(monkeypatch):
    """Gives a device's stream sm_75's limits, which every supported card can keep to."""

    def act_as_turing(device):
        for name in "capability", "shared_limit", "shared_per_multiprocessor", "slow_float64":
            monkeypatch.setattr(streams.current_stream(device), name, getattr(HostStream(75), name))

    return act_as_turing


@pytest.fixture(params=["torch", "host", pytest.param("gpu", marks=pytest.mark.gpu)])
def path(request):
    """Plain torch on the CPU, the kernels on the host, or the kernels on the GPU."""
    if request.param == "host":
        request.getfixturevalue("host_kernels")
    return request.param


@pytest.fixture
def device(path):
    return torch.device("cuda", torch.cuda.current_device()) if path == "gpu" else torch.device("cpu")


@pytest.fixture
def make(device):
    """A module. Its large eps keeps a step well conditioned where a gradient nearly cancels."""

    def make(tables=((9, 4), (5, 4)), **options):
        return TableBatchedEmbeddingBag(tables, **{"lr": 0.1, "eps": 0.1, "seed": 0, "device": device, **options})

    return make


@pytest.fixture
def pair(make):
    """A module and its oracle."""

    def pair(tables=((9, 4), (5, 4)), **options):
        module = make(tables, **options)
        return module, Oracle(module.tables(), **{"lr": 0.1, "eps": 0.1, **options})

    return pair


@pytest.fixture
def counting(make):
    """A module with one table, of rows 1, 2, 3 and 4."""
    return lambda width=4, **options: count_rows(make([(4, width)], **{"eps": 0, **options}))
