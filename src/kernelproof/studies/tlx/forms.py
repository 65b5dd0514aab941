"""Linear compression in plain torch, spelt in each way that can be the fastest.

Each function here takes the inputs, does whatever is not to be timed, and returns the call that is.
"""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial

import torch
from torch import Tensor

from kernelproof._utils import torch_internals
from kernelproof.studies.tlx.workloads import Inputs

Call = Callable[[], Tensor]
Form = Callable[[Inputs], Call]


def baseline(inputs: Inputs) -> Call:
    """Meta's: one product over features that were broadcast and joined beforehand."""
    return partial(product, _joined_weights(inputs), _joined_features(inputs))


def copying_baseline(inputs: Inputs) -> Call:
    """The same, with the copy inside the call."""
    weights = _joined_weights(inputs)
    return lambda: product(weights, _joined_features(inputs))


def decomposed(inputs: Inputs) -> Call:
    """Meta's first step, and on padded inputs its second."""
    return partial(_sum_of_products, *inputs)


def in_place(inputs: Inputs) -> Call:
    """cuBLAS adds the candidates' product to the gathered results, which saves a pass over the output."""
    w_user, w_cand, user, cand, cand_to_user = inputs
    return lambda: product(w_user, user).index_select(0, cand_to_user).baddbmm_(_for_each(w_cand, cand), cand)


def compiled(inputs: Inputs) -> Call:
    """`decomposed` for any number of users and candidates. torch compiles again only where one of them is 1."""
    aliases = [tensor.detach() for tensor in inputs]  # a mark stays on its tensor, and would reach `autotuned`
    for batched in aliases[2:]:
        torch_internals.maybe_mark_dynamic(batched, 0)
    return partial(torch.compile(_sum_of_products, fullgraph=True), *aliases)


def autotuned(inputs: Inputs) -> Call:
    """`decomposed` for this shape alone. torch tries its own Triton products against cuBLAS's, and may fuse the sum."""
    tuned = torch.compile(_sum_of_products, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")
    with _quietly():
        tuned(*inputs)
    return partial(tuned, *inputs)


def product(weights: Tensor, features: Tensor) -> Tensor:
    """Not `@`, which may fold the batch into one product, and copies the features to do so."""
    return torch.bmm(_for_each(weights, features), features)


@contextmanager
def _quietly() -> Iterator[None]:
    """The tuner reports every candidate, with a traceback for each one that does not fit the card."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _sum_of_products(w_user: Tensor, w_cand: Tensor, user: Tensor, cand: Tensor, cand_to_user: Tensor) -> Tensor:
    return product(w_cand, cand) + product(w_user, user).index_select(0, cand_to_user)


def _for_each(weights: Tensor, features: Tensor) -> Tensor:
    return weights.expand(features.shape[0], -1, -1)  # a stride of zero, not a copy


def _joined_weights(inputs: Inputs) -> Tensor:
    return torch.cat([inputs.w_user, inputs.w_cand], dim=1)


def _joined_features(inputs: Inputs) -> Tensor:
    return torch.cat([inputs.user.index_select(0, inputs.cand_to_user), inputs.cand], dim=1)
