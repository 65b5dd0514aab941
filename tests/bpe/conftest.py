import functools

import copies
import pytest
import torch

from kernelproof import Tokenizer
from kernelproof.bpe.cuda.encoder import GpuEncoder

KERNELS = ["host build", pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def _tokenizer(vocabulary, backend):
    tokenizer = Tokenizer(vocabulary, device="cuda" if backend == "gpu" else "cpu")
    if backend == "host build":
        tokenizer._encoder = GpuEncoder(vocabulary, torch.device("cpu"))
    return tokenizer


def _maker(request):
    if request.param == "host build":
        request.getfixturevalue("host_stream")
    return functools.partial(_tokenizer, backend=request.param)


@pytest.fixture(params=["reference", *KERNELS])
def make_tokenizer(request):
    return _maker(request)


@pytest.fixture
def tok(make_tokenizer, vocabulary):
    """GPT-2 on each path: the CPU reference, the kernels built for the host, and the kernels on a GPU."""
    return make_tokenizer(vocabulary)


@pytest.fixture(params=KERNELS)
def kernels(request, vocabulary):
    return _maker(request)(vocabulary)


@pytest.fixture
def gpu(vocabulary):
    return _tokenizer(vocabulary, "gpu")


_source = functools.cache(copies.find)


@pytest.fixture
def source(name, rank_files):
    """The vocabulary that the test's parameter `name` gives, with its own library."""
    return _source(name)


@pytest.fixture
def each(make_tokenizer, source):
    """That vocabulary on each path."""
    return make_tokenizer(source.ours.vocabulary)


@pytest.fixture(params=KERNELS)
def each_kernels(request, source):
    return _maker(request)(source.ours.vocabulary)
