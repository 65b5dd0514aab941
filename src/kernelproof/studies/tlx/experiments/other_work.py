"""Work that the post does not measure and our kernel was not tuned for: other sizes, fp32 and the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Benchmark, Mismatch, Row, Suite
from kernelproof.lab.bench.suite import Measurements
from kernelproof.lab.bench.tidy import join
from kernelproof.studies.tlx.experiments.compress import all_but_yours
from kernelproof.studies.tlx.providers import Compressor, Decomposed
from kernelproof.studies.tlx.reference import ALLOWED
from kernelproof.studies.tlx.workloads import Case, Inputs, cuts, generate, round_up

BACKWARD = "backward pass"

Gradients = Callable[[], Sequence[Tensor]]


def forward_cases(main: Case) -> list[Case]:
    """Each changes one thing about the main shape."""
    m, n = main.shape.m, main.shape.n
    changes = dict.fromkeys([("m", ceil_div(m, 4)), ("m", round_up(m, 256)), ("n", ceil_div(n, 16)), ("n", n | 1)])
    cases = [Case(replace(main.shape, **{size: to}), main.dtype, f"{size.upper()}={to}") for size, to in changes]
    return [*cases, Case(main.shape, torch.float32, "fp32")]


def measure(
    suite: Suite, benchmark: type[Benchmark[Case]], cases: Sequence[Case], names: Sequence[str], **options: Any
) -> Measurements:
    """Each case at the largest batch that fits, which its name gives if that is not the main one."""

    def at(case: Case) -> Measurements:
        return suite.measure(benchmark, [case], names, **options)

    parts = []
    for case in cases:
        smaller = [replace(cut, name=f"{case}, B={cut.shape.batch}") for cut in cuts(suite.run, case)[1:]]
        parts.append(suite.largest([case, *smaller], at, needs=all_but_yours(suite))[1])
    return Measurements(*map(join, zip(*parts, strict=True)))


class Backward(Benchmark[Case]):
    """The gradients of all four floating-point inputs."""

    clock = "queued"

    def __init__(self, workload: Case, device: torch.device, seed: int) -> None:
        super().__init__(workload, device, seed)
        shape, generator = workload.shape, torch.Generator(device).manual_seed(seed + 1)
        self.inputs = generate(shape, device, seed, dtype=workload.dtype, padded=True)
        self.grad = self.inputs.cand.new_empty(shape.batch, shape.m, shape.n).normal_(generator=generator)
        self.exact = self.prepare(Decomposed(), torch.float64)()

    def prepare(self, provider: Compressor, dtype: torch.dtype | None = None) -> Gradients:
        """The forward pass runs once, here."""
        dtype = dtype or self.workload.dtype
        w_user, w_cand, user, cand = leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in self.inputs[:4]]
        out = provider.compress(Inputs(w_user, w_cand, user, cand, self.inputs.cand_to_user))()
        return partial(torch.autograd.grad, out, leaves, self.grad.to(dtype), retain_graph=True)

    def check(self, provider: Compressor, call: Gradients) -> Row:
        """By the norm of the error: torch sums a user's candidates in 16 bits, which spoils single elements."""
        errors, allowed = [], ALLOWED[self.workload.dtype]
        for field, found, exact in zip(Inputs._fields, call(), self.exact, strict=False):
            errors.append(float(torch.linalg.vector_norm(exact - found) / torch.linalg.vector_norm(exact)))
            if not errors[-1] <= allowed:
                raise Mismatch(f"its gradient of {field} is off by {errors[-1]:.2g} of its norm")
        return {"error": max(errors), "allowed": allowed}
