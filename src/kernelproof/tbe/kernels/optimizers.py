"""One optimizer step on a block of rows, in fp32. reference.py has the formulas.

Reading is apart from stepping, so that the rows travel while their gradients are summed. A row is used once and a
gradient many times, so rows leave the cache first.
"""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.rounding import mix, round_stochastically
from kernelproof.tbe.kernels.rows import load_address, locate
from kernelproof.tbe.kernels.structs import FIRST_STATE, SECOND_STATE, WEIGHTS

LARGEST_ORDER = tl.constexpr(2.0**30)  # beyond it, a norm is the maximum to fp32's precision


@triton.jit
def prepare(table: tl.tensor, number: tl.tensor, settings: tl.tuple, RULE: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """A table's addresses, and this step's coefficients. A fade is one minus a beta."""
    factor, lr, steps, seed, eps, decay, first_fade, second_fade = settings
    first_bias, second_bias, key = 1.0, 1.0, 0
    if RULE.optimizer == "adam":
        first_bias, second_bias = _bias(first_fade, tl.load(steps) + 1), _bias(second_fade, tl.load(steps) + 1)
    if RULE.stochastic:
        bits = tl.load(seed)
        key = mix(mix(bits.to(tl.uint32)) + (bits >> 32).to(tl.uint32))
        key = mix(mix(key + tl.load(steps).to(tl.uint32)) + number.to(tl.uint32))
    addresses = (
        load_address(table + WEIGHTS, RULE.dtype),
        load_address(table + FIRST_STATE, tl.float32),
        load_address(table + SECOND_STATE, tl.float32),
    )
    rate = tl.load(lr).to(tl.float32)
    return addresses, (tl.load(factor), rate, eps, decay, first_fade, second_fade, first_bias, second_bias, key)


@triton.jit
def _bias(fade: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """1 - beta^steps, which cancels in fp32."""
    return (1 - tl.exp(steps.to(tl.float64) * tl.log(1 - tl.cast(fade, tl.float64)))).to(tl.float32)


@triton.jit
def read_rows(
    addresses: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    dims: tl.tensor,
    RULE: tl.constexpr,
) -> tl.tuple:
    """The weights, then whatever state the optimizer keeps."""
    mask = live[:, None] & (dims < width)[None, :]
    found: tl.tuple = (
        tl.load(locate(addresses[0], rows, width, dims), mask=mask, other=0.0, eviction_policy="evict_first"),
    )
    if RULE.optimizer == "rowwise_adagrad":
        found += (tl.load(addresses[1] + rows, mask=live, other=0.0),)
    elif RULE.optimizer != "sgd":
        found += (tl.load(locate(addresses[1], rows, width, dims), mask=mask, other=0.0),)
    if RULE.optimizer == "adam":
        found += (tl.load(locate(addresses[2], rows, width, dims), mask=mask, other=0.0),)
    return found


@triton.jit
def step_rows(
    addresses: tl.tuple, coefficients: tl.tuple, found: tl.tuple, grads: tl.tensor, rows: tl.tensor, live: tl.tensor,
    width: tl.tensor, dims: tl.tensor, RULE: tl.constexpr
) -> None:  # fmt: skip
    factor, lr, eps, decay, first_fade, second_fade, first_bias, second_bias, key = coefficients
    grads *= factor
    mask = live[:, None] & (dims < width)[None, :]
    weights = found[0].to(tl.float32)
    if RULE.decay == "l2":
        grads += decay * weights
    elif RULE.decay == "decoupled":
        weights *= 1 - lr * decay

    if RULE.optimizer == "sgd":
        weights -= lr * grads
    elif RULE.optimizer == "rowwise_adagrad":
        squares = found[1] + tl.sum(grads * grads, 1) / width
        tl.store(addresses[1] + rows, squares, mask=live)
        weights -= _rate(lr, squares, eps)[:, None] * grads
    elif RULE.optimizer == "adagrad":
        squares = found[1] + grads * grads
        tl.store(locate(addresses[1], rows, width, dims), squares, mask=mask)
        weights -= _rate(lr, squares, eps) * grads
    else:
        means = found[1] + first_fade * (grads - found[1])
        squares = found[2] + second_fade * (grads * grads - found[2])
        tl.store(locate(addresses[1], rows, width, dims), means, mask=mask)
        tl.store(locate(addresses[2], rows, width, dims), squares, mask=mask)
        weights -= _rate(lr / first_bias, squares / second_bias, eps) * means

    if RULE.stochastic:
        weights = round_stochastically(weights, key, rows, dims, RULE.dtype)
    tl.store(locate(addresses[0], rows, width, dims), weights, mask=mask, eviction_policy="evict_first")


@triton.jit
def row_norms(grads: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE.order == 2:
        norms = tl.sqrt(tl.sum(grads * grads, 1))
    else:  # relative to the largest, so that no power overflows
        norms = tl.max(tl.abs(grads), 1)
        if RULE.order < LARGEST_ORDER:
            shares = tl.abs(grads) / tl.where(norms == 0, 1.0, norms)[:, None]
            powers = tl.where(shares == 0, 0.0, tl.exp2(tl.log2(tl.where(shares == 0, 1.0, shares)) * RULE.order))
            norms *= tl.exp2(tl.log2(tl.maximum(tl.sum(powers, 1), 1.0)) / RULE.order)
    return norms


@triton.jit
def _rate(lr: tl.tensor, squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    scale = tl.sqrt(squares) + eps
    return tl.where(scale == 0, 0.0, lr / tl.where(scale == 0, 1.0, scale))
