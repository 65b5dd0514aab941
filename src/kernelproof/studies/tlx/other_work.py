"""Work that the post does not measure and our kernel was not tuned for: other sizes, fp32 and the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from kernelproof.gpu.jit import ceil_div
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.style import OURS
from kernelproof.studies.tlx import forms
from kernelproof.studies.tlx.contenders import IN_PLACE, PADDED
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.oracle import ALLOWED
from kernelproof.studies.tlx.workloads import Inputs, Shape, round_up

FP32, BACKWARD = "fp32", "backward pass"
NAMES = (PADDED, IN_PLACE, OURS)
SAMPLES = 9

Gradients = Callable[[], Sequence[Tensor]]


def forward_cases(lineup: Lineup) -> dict[str, tuple[Shape, torch.dtype]]:
    """Each changes one thing about the main shape."""
    main = lineup.shape
    changes = [("m", ceil_div(main.m, 4)), ("m", round_up(main.m, 256)), ("n", ceil_div(main.n, 16)), ("n", main.n | 1)]
    cases = {f"{size.upper()}={value}": (replace(main, **{size: value}), lineup.dtype) for size, value in changes}
    return cases | {FP32: (main, torch.float32)}


def measure(lineup: Lineup) -> pd.DataFrame:
    cases = forward_cases(lineup)
    parts = [lineup.attempt(THE_DATA, case, _forward, lineup, case, *work) for case, work in cases.items()]
    parts.append(lineup.attempt(THE_DATA, BACKWARD, _backward, lineup))
    lineup.release()
    return join(parts)


def checked_gradients(name: str, form: forms.Form, inputs: Inputs, grad: Tensor, exact: Sequence[Tensor]) -> Gradients:
    """By the norm of the error: torch sums a user's candidates in 16 bits, which spoils single elements."""
    call = gradients(form, inputs, grad)
    for field, found, expected in zip(Inputs._fields, call(), exact, strict=False):
        error = float(torch.linalg.vector_norm(expected - found) / torch.linalg.vector_norm(expected))
        if not error <= ALLOWED[grad.dtype]:
            raise AssertionError(f"{name}'s gradient of {field} is off by {error:.2g} of its norm")
    return call


def gradients(form: forms.Form, inputs: Inputs, grad: Tensor) -> Gradients:
    """Of all four floating-point inputs. The forward pass runs once, here."""
    w_user, w_cand, user, cand = leaves = [tensor.detach().requires_grad_() for tensor in inputs[:4]]
    out = form(Inputs(w_user, w_cand, user, cand, inputs.cand_to_user))()
    return partial(torch.autograd.grad, out, leaves, grad, retain_graph=True)


def exact_gradients(inputs: Inputs, grad: Tensor) -> Sequence[Tensor]:
    w_user, w_cand, user, cand = (tensor.double() for tensor in inputs[:4])
    return gradients(forms.decomposed, Inputs(w_user, w_cand, user, cand, inputs.cand_to_user), grad.double())()


def _forward(lineup: Lineup, case: str, shape: Shape, dtype: torch.dtype) -> pd.DataFrame:
    return lineup.time(case, lineup.enter(case, lineup.generate(shape, dtype=dtype), NAMES), SAMPLES)


def _backward(lineup: Lineup) -> pd.DataFrame:
    inputs = lineup.generate(lineup.shape, padded=True)
    generator = torch.Generator(lineup.run.device).manual_seed(lineup.run.seed + 1)
    grad = inputs.cand.new_empty(lineup.shape.batch, lineup.shape.m, lineup.shape.n).normal_(generator=generator)
    exact = exact_gradients(inputs, grad)
    calls = {
        name: lineup.attempt(name, BACKWARD, checked_gradients, name, lineup.form(name), inputs, grad, exact)
        for name in NAMES
    }
    return lineup.time(BACKWARD, {name: call for name, call in calls.items() if call}, SAMPLES)
