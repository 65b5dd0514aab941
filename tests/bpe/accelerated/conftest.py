import pytest
from forced_acceleration import force
from small_tokenizers import original

from kernelproof import accelerate

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def _maker(request, monkeypatch):
    if request.param == "host build":
        request.getfixturevalue("host_stream")
    force(monkeypatch, request.param)
    return lambda name: (original(name), accelerate(original(name)))


@pytest.fixture(params=["reference", GPU])
def both(request, monkeypatch):
    """Makes a small tokenizer by name, and an accelerated one that takes our path for every length."""
    return _maker(request, monkeypatch)


@pytest.fixture(params=["host build", GPU])
def both_with_kernels(request, monkeypatch):
    return _maker(request, monkeypatch)
