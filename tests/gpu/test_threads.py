"""A new thread has no CUDA context, and gets none from torch while its memory comes from the cache."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lce_oracles import random_problem
from samples import GPT2
from tbe_oracles import random_bags

from kernelproof import TableBatchedEmbeddingBag, Tokenizer, kmeans, linear_compress
from kernelproof.lab.bench.worker import Process

pytestmark = pytest.mark.gpu

FIRST_BACKWARD_IN_AUTOGRADS_THREAD = """
import torch
from kernelproof import TableBatchedEmbeddingBag
from kernelproof.tbe.training import autograd

autograd.CPU_LEAF = torch.empty(0)  # with the real one, autograd's thread steps only when it wins a race
module = TableBatchedEmbeddingBag([(9, 8)], optimizer="sgd", lr=1.0, sort_in_forward=False, device="cuda")
bags, grad = (torch.tensor([3], device="cuda"), torch.tensor([0, 1], device="cuda")), torch.ones(1, 8, device="cuda")
before = module.tables()[0][3].clone()
with torch.autograd.set_multithreading_enabled(False):  # loads the kernels, and fills the allocator's cache
    module(*bags).backward(grad)
module(*bags).backward(grad)
torch.testing.assert_close(module.tables()[0][3], before - 2)
"""


def tokenizing():
    tokenizer = Tokenizer.from_pretrained(GPT2, "cuda")
    text = torch.tensor(list(b"hello world, " * 100), dtype=torch.uint8, device="cuda")
    return lambda: tokenizer.encode_to_tensor(text)


def assigning():
    x = torch.randn(5000, 128, device="cuda", dtype=torch.float16)
    return lambda: kmeans.assign(x, x[:300])


def pooling():
    module = TableBatchedEmbeddingBag([(100, 8)], bounds_check="warn", device="cuda")
    bags = random_bags([100], 16, 3, False, device="cuda")
    return torch.no_grad()(lambda: module(*bags))


def compressing():
    problem = random_problem(96, 5, 131, 138, 98, 64, torch.float16, "cuda", 0)
    return lambda: linear_compress(*problem, check_indices=False)


@pytest.mark.parametrize("prepare", [tokenizing, assigning, pooling, compressing])
def test_a_call_may_be_the_first_thing_that_a_thread_does(prepare):
    call = prepare()
    expected = call().cpu()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result().cpu(), expected)


def test_a_step_may_be_the_first_thing_that_autograd_does():
    command = [sys.executable, "-c", FIRST_BACKWARD_IN_AUTOGRADS_THREAD]
    result = subprocess.run(command, env=Process().environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
